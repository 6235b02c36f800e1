#include "base/safetensors/file.h"
#include "base/safetensors/header.h"
#include "tests/support/allocations.h"
#include "tests/support/folder.h"
#include "tests/support/testing.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ENTRY(type, shape, offsets)                                                                \
    "{'dtype':'" type "','shape':[" shape "],'data_offsets':[" offsets "]}"

static shardplan_error *error;

/* The header is written with ' for ". */
static void write_file(const char *header, const void *data, size_t data_bytes)
{
    const uint64_t length = strlen(header);
    FILE *file = fopen("t", "wb");
    assert_non_null(file);
    fwrite(&length, sizeof length, 1, file);
    for (const char *c = header; *c; c++)
        fputc(*c == '\'' ? '"' : *c, file);
    fwrite(data, 1, data_bytes, file);
    assert_int_equal(fclose(file), 0);
}

static shardplan_tensors *open_file(void)
{
    shardplan_tensors *file;
    assert_ok(shardplan_tensors_open("t", &file, &error), &error);
    return file;
}

static void assert_refused(shardplan_status status, const char *says)
{
    shardplan_tensors *file;
    assert_fails(shardplan_tensors_open("t", &file, &error), &error, status, says);
    assert_null(file);
}

static void write_odd_file(void)
{
    write_file(
        "{ 'late' : {'shape':[2], 'extra':{'a':['}']}, 'data_offsets':[3,7],'dtype':'I16'},\n"
        "'__metadata__':{'format':'pt','q\\'\\\\':'\\u00e9}', '':''},"
        "'empty':" ENTRY("F32", "4611686018427387904,8,0",
                         "3,3") ","
                                "'packed':" ENTRY("F4", "2,2",
                                                  "1,3") ","
                                                         "'':" ENTRY("U8", "", "0,1") "}      \n ",
        "\x07..\x01\x02\xff\xff", 7);
}

static void odd_but_valid_files_are_read(void **state)
{
    (void)state;
    write_odd_file();
    shardplan_tensors *file = open_file();
    shardplan_tensor about = {.size = sizeof about};
    int64_t values[2];
    size_t index;
    assert_int_equal(shardplan_tensors_count(file), 4);
    assert_ok(shardplan_tensors_require(file, "late", 1, (int64_t[]){-1}, &index, &error), &error);
    assert_ok(shardplan_tensors_read(file, index, 0, 2, SHARDPLAN_TENSOR_I64, values, &error),
              &error);
    assert_true(values[0] == 0x201 && values[1] == -1);
    shardplan_tensors_describe(file, (size_t)shardplan_tensors_find(file, ""), &about);
    assert_true(about.axes == 0 && about.elements == 1);
    shardplan_tensors_describe(file, (size_t)shardplan_tensors_find(file, "empty"), &about);
    assert_true(about.axes == 3 && about.elements == 0);
    shardplan_tensors_describe(file, (size_t)shardplan_tensors_find(file, "packed"), &about);
    assert_int_equal(about.type, SHARDPLAN_TENSOR_OTHER);
    assert_string_equal(about.type_name, "F4");
    assert_int_equal(shardplan_tensors_find(file, "ate"), -1);
    assert_string_equal(shardplan_tensors_metadata(file, "q\"\\"), "\xc3\xa9}");
    assert_null(shardplan_tensors_metadata(file, "other"));
    shardplan_tensors_close(file);

    write_file("{'__metadata__':null}", "", 0);
    file = open_file();
    assert_int_equal(shardplan_tensors_find(file, "late"), -1);
    shardplan_tensors_close(file);
}

static void u0000_reads_as_two_bytes(void **state)
{
    (void)state;
    write_file("{'__metadata__':{'k\\u0000':'\\u00010\\\\u0000\\u0000'},"
               "'\\u0000':" ENTRY("U8", "0", "0,0") "}",
               "", 0);
    shardplan_tensors *file = open_file();
    assert_string_equal(shardplan_tensors_metadata(file, "k\xc0\x80"), "\0010\\u0000\xc0\x80");
    assert_int_equal(shardplan_tensors_find(file, "\xc0\x80"), 0);
    shardplan_tensors_close(file);
}

static void bad_requests_are_refused(void **state)
{
    (void)state;
    write_odd_file();
    shardplan_tensors *file = open_file();
    size_t late = (size_t)shardplan_tensors_find(file, "late");
    const size_t packed = (size_t)shardplan_tensors_find(file, "packed");
    const int64_t shape[] = {-1, 3};
    float out[2];
    assert_fails(shardplan_tensors_require(file, "late", 2, shape, &late, &error), &error,
                 SHARDPLAN_INVALID, "t: tensor \"late\" has shape [2]; expected [any, 3]");
    assert_fails(shardplan_tensors_require(file, "gone", 2, shape, &late, &error), &error,
                 SHARDPLAN_INVALID, "\"gone\" is missing");
    assert_fails(shardplan_tensors_read(file, late, 1, 2, SHARDPLAN_TENSOR_F32, out, &error),
                 &error, SHARDPLAN_INVALID, "has 2 elements");
    assert_fails(shardplan_tensors_read(file, packed, 0, 1, SHARDPLAN_TENSOR_F32, out, &error),
                 &error, SHARDPLAN_INVALID, "is F4, which cannot be read as F32");
    assert_fails(shardplan_tensors_read(file, 4, 0, 1, SHARDPLAN_TENSOR_F32, out, &error), &error,
                 SHARDPLAN_INVALID, "none is number 4");
    assert_int_equal(truncate("t", 20), 0);
    assert_fails(shardplan_tensors_read(file, late, 0, 2, SHARDPLAN_TENSOR_F32, out, &error),
                 &error, SHARDPLAN_IO_ERROR, "cut short while open");
    shardplan_tensors_close(file);
}

static void damaged_headers_are_refused(void **state)
{
    static const struct {
        const char *header, *says;
    } cases[] = {
        {"[]", "expected '{'"},
        {"{'a'}", "at byte 13: ':' expected"},
        {"{'a':7}", "expected a tensor's entry"},
        {"{'a", "ends inside a value"},
        {"{} x", "only spaces may follow"},
        {"{'\xff':{}}", "decode byte 0xff"},
        {"{'a':" ENTRY("U8", "01", "0,1") "}", "damaged"},
        {"{'a':" ENTRY("U8", "1,", "0,1") "}", "damaged"},
        {"{'a':" ENTRY("U8", "18446744073709551617", "0,1") "}", "damaged"},
        {"{'a':{}}", "dtype must be a string"},
        {"{'a':" ENTRY("U8", "1", "0,1") ",}", "string or '}' expected"},
        {"{'a':" ENTRY("U8", "-1", "0,1") "}", "shape must be"},
        {"{'a':" ENTRY("U8", "1.0", "0,1") "}", "shape must be"},
        {"{'a':" ENTRY("U8", "1", "1") "}", "data_offsets must be"},
        {"{'a':" ENTRY("U8", "1", "2,1") "}", "data_offsets must be"},
        {"{'a':" ENTRY("F32", "3", "0,8") "}", "takes 12 bytes, but its data_offsets span 8"},
        {"{'a':" ENTRY("F32", "4294967296,4294967296", "0,0") "}", "takes over"},
        {"{'a':" ENTRY("F32", "3", "0,12") "}", "cut short: it has 71 bytes, but tensor \"a\""},
        {"{'a':" ENTRY("U8", "2", "0,2") ",'b':" ENTRY("U8", "2", "1,3") "}", "overlap"},
        {"{'a':" ENTRY("U8", "1", "0,1") ",'a':" ENTRY("U8", "1", "1,2") "}",
         "duplicate object key near '\"a\"'"},
        {"{'a':" ENTRY("U8", "7", "1,8") "}", "1 bytes in a hole, from byte 61, belong to no"},
        {"{'a':" ENTRY("U8", "5", "0,5") "}", "3 bytes at its end, from byte 66, belong to no"},
        {"{'__metadata__':[]}", "an object or null"},
        {"{'a':" ENTRY("U8", "1", "0,1") "]", "'}' expected"},
        {"{'__metadata__':{'a':1}}", "must be strings"},
        {"{'__metadata__':{'a':'','a':''}}", "duplicate object key near '\"a\"'"},
    };
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        write_file(cases[c].header, "12345678", 8);
        assert_refused(SHARDPLAN_INVALID, cases[c].says);
    }
}

static void a_hostile_header_is_refused_without_being_held(void **state)
{
    enum { BYTES = 1 << 20 };
    static const char start[] = "{'a':{'shape':[";
    char *header = SP_TEST_NEW(char, BYTES + 1);
    (void)state;
    for (size_t i = 0; i < BYTES; i++)
        header[i] = i < strlen(start) ? start[i] : "[],"[i % 3];
    write_file(header, "", 0);
    free(header);
    const long before = sp_allocation_count();
    assert_refused(SHARDPLAN_INVALID, "over 64 KiB");
    assert_in_range(sp_allocation_count() - before, 1, 100);
}

static void write_long_header(int tensors, const char *ending)
{
    sp_text header = {0};
    sp_put(&header, "{'__metadata__':{");
    for (int i = 0; i < tensors; i++)
        sp_text_printf(&header, "%s'key %d':'{['", i ? "," : "", i);
    sp_put(&header, "}");
    for (int i = 0; i < tensors; i++)
        sp_text_printf(&header, ", 't,%d':" ENTRY("U8", "0", "0,0"), i);
    sp_put(&header, ending);
    write_file(header.data, "", 0);
    free(header.data);
}

static void a_long_header_reads_as_a_short_one(void **state)
{
    enum { TENSORS = 10000 };
    (void)state;
    write_long_header(TENSORS, "}");
    shardplan_tensors *file = open_file();
    assert_int_equal(shardplan_tensors_count(file), TENSORS);
    assert_string_equal(shardplan_tensors_metadata(file, "key 9999"), "{[");
    shardplan_tensors_close(file);
    write_long_header(TENSORS, ",'t,0':" ENTRY("U8", "0", "0,0") "}");
    assert_refused(SHARDPLAN_INVALID, "\"t,0\" twice");
    /* One of these has its last comma where a run would end. */
    for (int tensors = 200; tensors < 300; tensors++) {
        write_long_header(tensors, ",}");
        assert_refused(SHARDPLAN_INVALID, "string or '}' expected");
    }
}

static void overlong_strings_are_neither_written_nor_read(void **state)
{
    enum { BYTES = 17 << 20 };
    char *text = SP_TEST_NEW(char, BYTES + 1);
    sp_tensor_entry tensor = sp_new_tensor(text, SHARDPLAN_TENSOR_F32, 0, NULL);
    sp_tensors_header header = {.tensors = &tensor, .count = 1};
    (void)state;
    memset(text, 'x', BYTES);
    assert_fails(sp_lay_out_header(&header, "t", &error), &error, SHARDPLAN_INVALID,
                 "allowed: up to 2097152");
    text[0] = '{';
    text[1] = '"';
    write_file(text, "", 0);
    free(text);
    assert_refused(SHARDPLAN_INVALID, "over 16 MiB");
}

static void other_kinds_of_file_are_named(void **state)
{
    static const struct {
        const char *start, *says;
    } cases[] = {
        {"PK\3\4........archive/data.pkl", "PyTorch file (.pt); convert it with safetensors.torch"},
        {"\x80\2\x8a\nl\xfc\x9c", "PyTorch file (.pt)"},
        {"PK\3\4........items.weight.npy", "(.npz); convert it with safetensors.numpy"},
        {"PK\3\4........", "zip archive"},
        {"\x93NUMPY\1", "(.npy)"},
        {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
        {"{\"version\": 1}", "allowed: up to 100000000"},
        {"", "only 0 bytes"},
    };
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        FILE *file = fopen("t", "wb");
        assert_non_null(file);
        fputs(cases[c].start, file);
        fclose(file);
        assert_refused(SHARDPLAN_INVALID, cases[c].says);
    }
    write_file("{}      ", "", 0);
    assert_int_equal(truncate("t", 12), 0);
    assert_refused(SHARDPLAN_INVALID, "its header ends at byte 16");
    assert_int_equal(unlink("t"), 0);
    assert_refused(SHARDPLAN_IO_ERROR, "t: cannot read: No such file");
    assert_int_equal(mkfifo("t", 0600), 0);
    assert_refused(SHARDPLAN_IO_ERROR, "a pipe");
}

static void floats_are_rounded_once(void **state)
{
    static const struct {
        const char *name;
        double value;
        uint16_t f16, bf16;
    } cases[] = {
        {"just past fp16's tie", 1 + 0x1p-11 + 0x1p-40, 0x3c01, 0x3f80},
        {"just short of fp16's tie", 1 + 0x3p-11 - 0x1p-40, 0x3c01, 0x3f80},
        {"just past bf16's tie", -(1 + 0x1p-8 + 0x1p-40), 0xbc04, 0xbf81},
        {"a true tie", 1 + 0x1p-11, 0x3c00, 0x3f80},
        {"past every float", 1e300, 0x7c00, 0x7f80},
        {"below every float", -1e-300, 0x8000, 0x8000},
        {"infinite", -INFINITY, 0xfc00, 0xff80},
    };
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        uint16_t f16, bf16;
        sp_convert(&cases[c].value, SHARDPLAN_TENSOR_F64, &f16, SHARDPLAN_TENSOR_F16, 1);
        sp_convert(&cases[c].value, SHARDPLAN_TENSOR_F64, &bf16, SHARDPLAN_TENSOR_BF16, 1);
        if (f16 != cases[c].f16 || bf16 != cases[c].bf16)
            fail_msg("%s: got %#x and %#x", cases[c].name, f16, bf16);
    }
}

static void every_type_reads_as_a_number(void **state)
{
    static const struct {
        const char *type;
        uint64_t bits;
        double value;
    } cases[] = {
        {"F32", 0xc0200000, -2.5}, {"F16", 0xc100, -2.5},      {"BF16", 0xc020, -2.5},
        {"F8_E4M3", 0xfe, -448},   {"F8_E4M3", 0x01, 0x1p-9},  {"F8_E5M2", 0x7b, 57344},
        {"I64", UINT64_MAX, -1},   {"I32", 0xffffffff, -1},    {"I8", 0xff, -1},
        {"U16", 0xffff, 65535},    {"U32", 1U << 31, 0x1p+31}, {"BOOL", 1, 1},
    };
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        double value;
        sp_convert(&cases[c].bits, sp_tensor_type_named(cases[c].type), &value,
                   SHARDPLAN_TENSOR_F64, 1);
        if (value != cases[c].value)
            fail_msg("%s: got %g, want %g", cases[c].type, value, cases[c].value);
    }
}

static void the_first_float_that_is_not_finite_is_found_at_any_place(void **state)
{
    enum { COUNT = 600 };
    static const struct {
        shardplan_tensor_type type;
        uint64_t lowest, not_finite;
    } cases[] = {
        {SHARDPLAN_TENSOR_F64, 0xffefffffffffffff, 0x7ff0000000000000},
        {SHARDPLAN_TENSOR_F32, 0xff7fffff, 0xffc00000},
        {SHARDPLAN_TENSOR_F16, 0xfbff, 0x7c00},
        {SHARDPLAN_TENSOR_BF16, 0xff7f, 0xff80},
    };
    char floats[(COUNT + 1) * sizeof(double)];
    (void)state;
    for (size_t c = 0; c < SP_COUNT(cases); c++) {
        const size_t bytes = sp_tensor_type_of(cases[c].type)->bytes;
        for (size_t place = 0; place <= COUNT; place++) {
            for (size_t i = 0; i <= COUNT; i++)
                memcpy(floats + i * bytes, i == place ? &cases[c].not_finite : &cases[c].lowest,
                       bytes);
            assert_int_equal(sp_first_not_finite(floats, cases[c].type, COUNT), place);
        }
    }
}

static void a_long_range_converts_across_blocks(void **state)
{
    enum { COUNT = 10000, FIRST = 3 };
    static double stored[COUNT];
    static float found[COUNT];
    (void)state;
    for (int i = 0; i < COUNT; i++)
        stored[i] = i;
    write_file("{'a':" ENTRY("F64", "10000", "0,80000") "}", stored, sizeof stored);
    shardplan_tensors *file = open_file();
    assert_ok(
        shardplan_tensors_read(file, 0, FIRST, COUNT - FIRST, SHARDPLAN_TENSOR_F32, found, &error),
        &error);
    for (int i = FIRST; i < COUNT; i++)
        assert_true(found[i - FIRST] == i);
    shardplan_tensors_close(file);
}

static void a_written_header_keeps_every_tensor_aligned(void **state)
{
    static const char want[] = "{\"__metadata__\":{\"k\":\"v\"},"
                               "\"half\":{\"dtype\":\"F16\",\"shape\":[3],\"data_offsets\":[8,14]},"
                               "\"count\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[0,8]}}";
    const int64_t three = 3;
    sp_tensor_entry tensors[] = {sp_new_tensor("half", SHARDPLAN_TENSOR_F16, 1, &three),
                                 sp_new_tensor("count", SHARDPLAN_TENSOR_I64, 0, NULL)};
    sp_metadata_entry text = {"k", "v"};
    sp_tensors_header header = {
        .tensors = tensors, .count = 2, .metadata = &text, .metadata_count = 1};
    (void)state;
    assert_ok(sp_lay_out_header(&header, "t", &error), &error);
    assert_memory_equal(header.bytes.data + SP_LENGTH_BYTES, want, strlen(want));
    assert_int_equal(header.bytes.length % 8, 0);
    free(header.bytes.data);
}

static void every_failed_allocation_is_an_error(void **state)
{
    (void)state;
    write_file("{'fourteen.bytes':" ENTRY("U8", "1", "0,1") ",'__metadata__':{'a':'b'}}", "x", 1);
    for (long n = 0;; n++) {
        shardplan_tensors *file;
        sp_fail_allocation(n);
        const shardplan_status status = shardplan_tensors_open("t", &file, &error);
        shardplan_tensors_close(file);
        if (!sp_allocation_failed())
            break;
        assert_fails(status, &error, SHARDPLAN_OUT_OF_MEMORY, "out of memory");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SP_TEST_IN_FOLDER(odd_but_valid_files_are_read),
        SP_TEST_IN_FOLDER(u0000_reads_as_two_bytes),
        SP_TEST_IN_FOLDER(bad_requests_are_refused),
        SP_TEST_IN_FOLDER(damaged_headers_are_refused),
        SP_TEST_IN_FOLDER(a_hostile_header_is_refused_without_being_held),
        SP_TEST_IN_FOLDER(a_long_header_reads_as_a_short_one),
        SP_TEST_IN_FOLDER(overlong_strings_are_neither_written_nor_read),
        SP_TEST_IN_FOLDER(other_kinds_of_file_are_named),
        cmocka_unit_test(floats_are_rounded_once),
        cmocka_unit_test(every_type_reads_as_a_number),
        cmocka_unit_test(the_first_float_that_is_not_finite_is_found_at_any_place),
        SP_TEST_IN_FOLDER(a_long_range_converts_across_blocks),
        cmocka_unit_test(a_written_header_keeps_every_tensor_aligned),
        SP_TEST_IN_FOLDER(every_failed_allocation_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
