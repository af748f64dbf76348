/* All-reduce between two ranks on one loopback connection: both send a chunk while they receive the peer's, and add it.
 * They never sleep. The ways are the sizes of a chunk. */

#include "job.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

static const char *const WAYS[] = {"60 KiB", "240 KiB", "960 KiB", NULL};

/* A loopback packet holds a little under 64 KiB. */
enum { PACKET = (60 << 10) / sizeof(float) };

static int ends[2];
static _Alignas(64) float arrived[16 * PACKET];

static size_t progress(ssize_t moved) {
    if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR)) fail("the connection broke");
    return moved < 0 ? 0 : moved;
}

static void run(const struct call *c) {
    if (c->op != ALL_REDUCE) fail("there is no bare loop for this call");
    for (size_t at = 0, chunk = PACKET << 2 * way; at < c->count; at += chunk) {
        float *data = c->input + at;
        size_t len = least(chunk, c->count - at), bytes = len * sizeof(float);
        for (size_t sent = 0, got = 0; sent < bytes || got < bytes;) {
            if (sent < bytes) sent += progress(send(ends[rank], (char *)data + sent, bytes - sent, MSG_DONTWAIT));
            if (got < bytes) got += progress(recv(ends[rank], (char *)arrived + got, bytes - got, MSG_DONTWAIT));
        }
        sum(data, data, arrived, len);
    }
}

static void connect_ends(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t len = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, name, len) || listen(listener, 1) || getsockname(listener, name, &len) ||
        connect(ends[0], name, len) || (ends[1] = accept(listener, NULL, NULL)) < 0)
        fail("cannot connect on loopback");
    close(listener);
    for (int end = 0; end < 2; end++) setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

int main(int argc, char **argv) {
    connect_ends();
    start_ranks(argc, argv, WAYS, 2);
    sweep(argv + 3);
}
