#include "tools/batch/misnamed.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { LONGEST_WORD = 24, SHORTEST_MISTYPED = 5 };

/* What may stand between a feature's name and the rest. */
static const char separators[] = "._-/: ";

static bool fits_ids(const batch_feature *feature, const shardplan_tensor *tensor)
{
    return !batch_has(&feature->ids) && tensor->axes > 0;
}

static bool fits_bags(const batch_feature *feature, const shardplan_tensor *tensor)
{
    return feature->ids.about.axes == 1 && feature->bag_length >= 0 && tensor->axes == 1;
}

static bool fits_weights(const batch_feature *feature, const shardplan_tensor *tensor)
{
    /* One file may serve as both the batch and the weights. */
    const char *ending = strrchr(tensor->name, '.');
    const bool is_table = tensor->axes == 2 && tensor->shape[0] == feature->table_rows &&
                          tensor->shape[1] == feature->dim && ending &&
                          strcmp(ending, ".weight") == 0;
    return batch_has(&feature->ids) && !batch_has(&feature->weights) && tensor->axes > 0 &&
           tensor->elements == feature->ids.about.elements && !is_table;
}

static bool fits_grad(const batch_feature *feature, const shardplan_tensor *tensor)
{
    return batch_has(&feature->ids) && !batch_has(&feature->grad) &&
           batch_fits_grad(feature, tensor);
}

/* The words are those of PyTorch, TorchRec, TensorFlow and SciPy, without their separators. */
static const struct {
    const char *name;
    bool (*fits)(const batch_feature *feature, const shardplan_tensor *tensor);
    const char *words;
} roles[] = {
    {"ids", fits_ids, "ids id indices indexes index idx values input inputs inputids"},
    {"offsets", fits_bags, "offsets offset offs bagoffsets indptr ptr rowsplits"},
    {"lengths", fits_bags, "lengths length lens len baglengths rowlengths bagsizes"},
    {"weights", fits_weights,
     "weights weight persampleweights sampleweights peridweights idweights spweights psw"},
    {"grad", fits_grad,
     "grad grads gradient gradients gradoutput gradout outputgrad outputgradient outgrad"},
};

/* Equal but for two swapped letters; or, past the first letter of a long word, for any one. */
static bool resembles(const char *typed, const char *word, size_t length)
{
    const size_t typed_length = strlen(typed);
    size_t start = 0, end = 0;
    while (start < length && typed[start] == word[start])
        start++;
    while (start + end < length && start + end < typed_length &&
           typed[typed_length - 1 - end] == word[length - 1 - end])
        end++;
    const size_t typed_rest = typed_length - start - end, rest = length - start - end;
    const bool is_swap = typed_rest == 2 && rest == 2 && typed[start] == word[start + 1] &&
                         typed[start + 1] == word[start];
    return typed_rest + rest == 0 || is_swap ||
           (length >= SHORTEST_MISTYPED && start > 0 && typed_rest <= 1 && rest <= 1);
}

static bool resembles_any(const char *typed, const char *words)
{
    for (size_t length; (length = strcspn(words, " ")); words += length + (words[length] == ' ')) {
        if (resembles(typed, words, length))
            return true;
    }
    return false;
}

/* In small letters, and without separators. False for a text that can be no role's. `word` starts
 * as zeros. */
static bool read_word(const char *text, char word[LONGEST_WORD + 1])
{
    size_t length = 0;
    for (; *text && *text != '.' && length < LONGEST_WORD; text++) {
        if (!strchr(separators, *text))
            word[length++] = (char)tolower((unsigned char)*text);
    }
    return *text == '\0';
}

typedef struct {
    const char *text;
    size_t length;
} name_start;

/* A name that a feature's tensors start with. Several features may share one. */
typedef struct {
    const char *name;
    const batch_feature *feature;
} stem;

static int by_name(const void *a, const void *b)
{
    const stem *left = a, *right = b;
    const int order = strcmp(left->name, right->name);
    return order ? order : strcmp(left->feature->name, right->feature->name);
}

static int by_start(const void *key, const void *entry)
{
    const name_start *start = key;
    const char *name = ((const stem *)entry)->name;
    const int order = strncmp(start->text, name, start->length);
    return order ? order : -(name[start->length] != '\0');
}

static bool check_roles(const batch_file *batch, const stem *owner, const char *word,
                        const shardplan_tensor *tensor, shardplan_error **error)
{
    for (size_t r = 0; r < sizeof roles / sizeof *roles; r++) {
        /* Tables may share a feature's inputs, but never its gradient. */
        const char *name = roles[r].fits == fits_grad ? owner->feature->name : owner->name;
        if (roles[r].fits(owner->feature, tensor) && resembles_any(word, roles[r].words))
            return tool_fail(
                error,
                "%s: tensor \"%s\" looks meant as \"%s.%s\", which the file lacks; give "
                "it that name, or leave it out",
                batch->path, tensor->name, name, roles[r].name);
    }
    return true;
}

/* `stems` are sorted. The longest that a tensor's name starts with is its own. */
static bool check_tensor(const batch_file *batch, const stem *stems, size_t count,
                         const shardplan_tensor *tensor, shardplan_error **error)
{
    const stem *owner = NULL;
    name_start start = {tensor->name, strlen(tensor->name)};
    for (size_t tried = 0; !owner && start.length-- > 0 && tried < 2 * LONGEST_WORD; tried++) {
        if (strchr(separators, start.text[start.length]))
            owner = bsearch(&start, stems, count, sizeof *stems, by_start);
    }
    char word[LONGEST_WORD + 1] = "";
    if (!owner || !read_word(start.text + start.length + 1, word))
        return true;
    while (owner > stems && by_start(&start, owner - 1) == 0)
        owner--;
    bool ok = true;
    for (; ok && owner < stems + count && by_start(&start, owner) == 0; owner++)
        ok = check_roles(batch, owner, word, tensor, error);
    return ok;
}

bool batch_refuse_misnamed(const batch_file *batch, shardplan_error **error)
{
    stem *stems = calloc(2 * batch->feature_count + 1, sizeof *stems);
    if (!stems)
        return tool_fail(error, "out of memory for %zu features", batch->feature_count);
    size_t count = 0;
    for (size_t f = 0; f < batch->feature_count; f++) {
        const batch_feature *feature = &batch->features[f];
        stems[count++] = (stem){feature->name, feature};
        if (feature->shared_name)
            stems[count++] = (stem){feature->shared_name, feature};
    }
    /* As a feature that can lack nothing but its gradient. */
    batch_feature dense = {.name = "dense",
                           .dim = batch->dense_out_features,
                           .ids = batch->dense_input,
                           .weights = batch->dense_input,
                           .grad = batch->dense_grad};
    if (batch_has(&batch->dense_input)) {
        dense.bags = batch->dense_input.about.shape[0];
        stems[count++] = (stem){dense.name, &dense};
    }
    qsort(stems, count, sizeof *stems, by_name);
    shardplan_tensor tensor = {.size = sizeof tensor};
    bool ok = true;
    for (size_t i = 0; ok && shardplan_tensors_describe(batch->file, i, &tensor) == SHARDPLAN_OK;
         i++)
        ok = check_tensor(batch, stems, count, &tensor, error);
    free(stems);
    return ok;
}
