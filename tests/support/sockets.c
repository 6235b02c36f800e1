#include "tests/support/sockets.h"

#include "tests/support/testing.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_RANKS = 8, FIRST_SOCKET = 200 /* plus the peer's rank */ };

static int ranks_joined;

/* Entry 2r sends to rank r, and entry 2r + 1 receives from it. */
static const char *all_to_all(void *context, const shardplan_span *sends,
                              const shardplan_span *receives, double timeout_seconds)
{
    (void)context;
    size_t done[2 * MOST_RANKS] = {0};
    for (;;) {
        struct pollfd waits[2 * MOST_RANKS];
        bool any = false;
        for (int i = 0; i < 2 * ranks_joined; i++) {
            const bool is_left = done[i] < (i % 2 ? receives : sends)[i / 2].bytes;
            waits[i] =
                (struct pollfd){is_left ? FIRST_SOCKET + i / 2 : -1, i % 2 ? POLLIN : POLLOUT, 0};
            any |= is_left;
        }
        if (!any)
            return NULL;
        if (poll(waits, 2 * (nfds_t)ranks_joined, (int)(1000 * timeout_seconds)) == 0)
            return "it timed out";
        for (int i = 0; i < 2 * ranks_joined; i++) {
            if (!waits[i].revents)
                continue;
            const shardplan_span span = (i % 2 ? receives : sends)[i / 2];
            char *rest = (char *)span.data + done[i];
            const size_t left = span.bytes - done[i];
            const ssize_t moved = i % 2
                                      ? recv(waits[i].fd, rest, left, MSG_DONTWAIT)
                                      : send(waits[i].fd, rest, left, MSG_DONTWAIT | MSG_NOSIGNAL);
            if (moved <= 0)
                return "a peer has left";
            done[i] += (size_t)moved;
        }
    }
}

shardplan_comm *sp_join_sockets(void)
{
    char *place = getenv("TEST_SOCKET_RANK");
    if (!place)
        return NULL;
    shardplan_comm_callbacks callbacks = {
        .size = sizeof callbacks, .name = "sockets", .all_to_all = all_to_all};
    callbacks.rank = (int)strtol(place, &place, 10);
    callbacks.ranks = ranks_joined = (int)strtol(place, NULL, 10);
    shardplan_comm *comm;
    assert_int_equal(shardplan_comm_create(&callbacks, &comm, NULL), SHARDPLAN_OK);
    return comm;
}

static pid_t start_rank(int rank, int ranks, const int *sockets)
{
    char place[32], *arguments[] = {program_invocation_name, NULL};
    (void)snprintf(place, sizeof place, "%d %d", rank, ranks);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (int peer = 0; peer < ranks; peer++) {
        if (peer != rank)
            posix_spawn_file_actions_adddup2(&actions, sockets[peer], FIRST_SOCKET + peer);
    }
    pid_t child;
    assert_int_equal(setenv("TEST_SOCKET_RANK", place, 1), 0);
    assert_int_equal(posix_spawnp(&child, arguments[0], &actions, NULL, arguments, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    return child;
}

bool sp_launch_on_sockets(int ranks)
{
    int sockets[MOST_RANKS][MOST_RANKS];
    pid_t children[MOST_RANKS];
    assert_in_range(ranks, 2, MOST_RANKS);
    for (int rank = 0; rank < ranks; rank++) {
        for (int peer = rank + 1, pair[2]; peer < ranks; peer++) {
            assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair), 0);
            sockets[rank][peer] = pair[0];
            sockets[peer][rank] = pair[1];
        }
        children[rank] = start_rank(rank, ranks, sockets[rank]);
        for (int peer = 0; peer < ranks; peer++) {
            if (peer != rank)
                close(sockets[rank][peer]);
        }
    }
    bool passed = unsetenv("TEST_SOCKET_RANK") == 0;
    for (int left = ranks, status; left > 0; left--) {
        const pid_t ended = wait(&status);
        passed &= ended > 0 && status == 0;
        for (int rank = 0; rank < ranks; rank++) {
            children[rank] = children[rank] == ended ? 0 : children[rank];
            if (!passed && children[rank])
                kill(children[rank], SIGKILL);
        }
    }
    return passed;
}
