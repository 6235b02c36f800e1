/* Any text gives a plan or an error, and a plan's text reads back as the same plan and text. */
#include "planner/plan/plan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The shards of more ranks are too slow to write by the thousand. */
enum { MOST_RANKS = 64 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "does not hold: %s\n", what);
    abort();
}

static shardplan_plan *load(const char *text, size_t length)
{
    shardplan_builder *builder;
    shardplan_plan *plan = NULL;
    shardplan_error *error = NULL;
    if (shardplan_builder_from_json(text, length, "fuzz", &builder, &error) == SHARDPLAN_OK) {
        if (length % 4 == 0)
            shardplan_builder_limit_rows(builder, 6);
        shardplan_construct_plan(builder, &plan, &error);
    }
    require(!plan != !error, "there is either a plan or an error");
    require(!strpbrk(shardplan_error_message(error), "\x1b\r\b"), "messages are printable");
    shardplan_error_destroy(error);
    shardplan_builder_destroy(builder);
    return plan;
}

static void check_round_trip(const shardplan_plan *plan)
{
    const bool with_shards = plan->world_size <= MOST_RANKS;
    shardplan_builder *builder;
    shardplan_plan *again;
    char *text, *text_again;
    require(!shardplan_plan_to_json(plan, with_shards, &text, NULL), "a plan can be written");
    require(!shardplan_builder_from_json(text, strlen(text), NULL, &builder, NULL), "it is JSON");
    require(!shardplan_construct_plan(builder, &again, NULL), "it is valid");
    require(sp_plan_hash(again) == sp_plan_hash(plan), "it is the same plan");
    require(!shardplan_plan_to_json(again, with_shards, &text_again, NULL), "it can be written");
    require(strcmp(text, text_again) == 0, "it gives the same text");
    shardplan_text_destroy(text);
    shardplan_text_destroy(text_again);
    shardplan_plan_destroy(again);
    shardplan_builder_destroy(builder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    shardplan_plan *plan = load((const char *)data, size);
    if (plan)
        check_round_trip(plan);
    shardplan_plan_destroy(plan);
    return 0;
}
