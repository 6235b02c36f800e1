#include "tools/run/signals.h"

#include <signal.h>
#include <unistd.h>

char partial_output[SHARDPLAN_PATH_BYTES], partial_checkpoint[SHARDPLAN_PATH_BYTES];

/* On every rank, since a launcher kills the others as soon as one has ended. */
static void remove_and_end(int number)
{
    unlink(partial_output);
    unlink(partial_checkpoint);
    raise(number);
    _exit(128 + number); /* a container's first process outlives that */
}

void remove_partial_files_on_signals(void)
{
    static const int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
    const struct sigaction ours = {.sa_handler = remove_and_end,
                                   .sa_flags = SA_RESETHAND | SA_NODEFER};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction present;
        /* Not one that is ignored, as under nohup. */
        if (sigaction(numbers[i], NULL, &present) == 0 && present.sa_handler == SIG_DFL)
            sigaction(numbers[i], &ours, NULL);
    }
}
