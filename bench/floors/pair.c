/* Two ranks on cores of their own, with nothing but shared memory between them. The ways:
 *
 *   copied    each chunk is copied to a slot, and the peer takes it from there
 *   streamed  the same, with stores to the slot that bypass the cache
 *   swapped   the pass that takes a chunk leaves the next in its place, so a cache line crosses once for both
 *   uncached  swapped (streamed, for broadcast), with stores to the output that bypass the cache
 *   read      the kernel copies between the two buffers, by process_vm_readv
 */

#include "job.h"

#include <stdint.h>
#include <sys/uio.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

enum { COPIED, STREAMED, SWAPPED, UNCACHED, READ };
static const char *const WAYS[] = {"copied", "streamed", "swapped", "uncached", "read", NULL};

enum { CHUNK = (64 << 10) / sizeof(float), LINE = 64 / sizeof(float) };

/* By the parity of the meeting, so that a rank can fill one while its peer still reads the other; then by rank. */
static float (*slots)[2][CHUNK];

/* One rank's side of an exchange. `added` is summed into what arrives, and `kept` is copied to `keep`; both may be NULL. */
struct trade {
    const float *sent, *added, *kept;
    float *received, *keep;
};

static inline void copy(float *to, const float *from, size_t len) { memcpy(to, from, len * sizeof(float)); }

static inline void stream(float *to, const float *from, size_t len) {
    size_t at = 0;
#ifdef __AVX__
    if (len >= 2 * LINE) {
        for (; (uintptr_t)(to + at) % 64; at++) to[at] = from[at];
        for (; at + 8 <= len; at += 8) _mm256_stream_ps(to + at, _mm256_loadu_ps(from + at));
        _mm_sfence();
    }
#endif
    if (at < len) copy(to + at, from + at, len - at);
}

static inline void stage(float *slot, const float *from, size_t len, int streams) {
    if (streams) stream(slot, from, len);
    else copy(slot, from, len);
}

static inline void take(const struct trade *t, size_t at, const float *slot, size_t len) {
    if (t->added) sum(t->received + at, t->added + at, slot, len);
    else stage(t->received + at, slot, len, way == UNCACHED);
}

/* Takes a whole chunk from the slot, and leaves the next whole chunk there. */
static inline void take_and_leave(const struct trade *t, size_t at, float *slot) {
    float *to = t->received + at;
    const float *next = t->sent + at + CHUNK, *added = t->added ? t->added + at : NULL;
    size_t i = 0;
#ifdef __AVX__
    if (way == UNCACHED) {
        for (; (uintptr_t)(to + i) % 32; i++) to[i] = slot[i] + (added ? added[i] : 0), slot[i] = next[i];
        for (; i + 8 <= CHUNK; i += 8) {
            __m256 arrived = _mm256_loadu_ps(slot + i);
            _mm256_storeu_ps(slot + i, _mm256_loadu_ps(next + i));
            _mm256_stream_ps(to + i, added ? _mm256_add_ps(arrived, _mm256_loadu_ps(added + i)) : arrived);
        }
    }
#endif
    if (added) {
#pragma GCC ivdep
        for (; i < CHUNK; i++) to[i] = added[i] + slot[i], slot[i] = next[i];
    } else {
#pragma GCC ivdep
        for (; i < CHUNK; i++) to[i] = slot[i], slot[i] = next[i];
    }
}

static void transfer(typeof(process_vm_readv) *call, const float *own, const float *theirs, size_t len) {
    struct iovec here = {(void *)own, len * sizeof(float)}, there = {(void *)theirs, len * sizeof(float)};
    if (call(seats[!rank].pid, &here, 1, &there, 1, 0) != (ssize_t)here.iov_len) fail("cannot reach the peer's memory");
}

static const float *swap_addresses(const float *own) {
    seats[rank].offered = own;
    barrier();
    return seats[!rank].offered;
}

static void exchange_by_reading(const struct trade *t, size_t count) {
    if (t->received == t->sent) fail("reading cannot work in place");
    const float *theirs = swap_addresses(t->sent);
    /* A sum goes in pieces that are still cached when they are added. */
    for (size_t at = 0, len; at < count; at += len) {
        len = t->added ? least(4 * CHUNK, count - at) : count;
        transfer(process_vm_readv, t->received + at, theirs + at, len);
        if (t->added) sum(t->received + at, t->received + at, t->added + at, len);
    }
    if (t->kept) copy(t->keep, t->kept, count);
    barrier();
}

static inline __attribute__((always_inline)) void exchange(struct trade t, size_t count) {
    if (way == READ) return exchange_by_reading(&t, count);
    float *filled = NULL, *other = NULL;
    for (size_t at = 0; at < count; at += CHUNK) {
        size_t len = least(CHUNK, count - at), left = count - at - len;
        if (way < SWAPPED || at == 0) {
            filled = slots[meetings & 1][rank], other = slots[meetings & 1][!rank];
            stage(filled, t.sent + at, len, way == STREAMED);
        }
        if (t.kept) stage(t.keep + at, t.kept + at, len, way == UNCACHED);
        barrier();
        float *arrived = other;
        if (way >= SWAPPED && left >= CHUNK) {
            take_and_leave(&t, at, arrived);
        } else {
            take(&t, at, arrived, len);
            if (way >= SWAPPED && left) copy(arrived, t.sent + at + len, left);
        }
        other = filled, filled = arrived;
    }
    /* Swapping stays in one pair of slots, which the next call may start with. */
    if (way >= SWAPPED && count > CHUNK) barrier();
}

static void broadcast(float *data, size_t count, int is_root) {
    if (way == READ) {
        /* The root writes one half while its peer reads the other. */
        const float *theirs = swap_addresses(data);
        size_t half = count / 2;
        if (is_root) transfer(process_vm_writev, data, theirs, half);
        else transfer(process_vm_readv, data + half, theirs + half, count - half);
        return barrier();
    }
    for (size_t at = 0; at < count; at += CHUNK) {
        size_t len = least(CHUNK, count - at);
        float *slot = slots[meetings & 1][0];
        if (is_root) stage(slot, data + at, len, way != COPIED);
        barrier();
        if (!is_root) stage(data + at, slot, len, way == UNCACHED);
    }
}

static void run(const struct call *c) {
    float *in = c->input, *out = c->output;
    size_t n = c->count, own = rank * n, peers = !rank * n;
    switch (c->op) {
    case ALL_REDUCE: return exchange((struct trade){.sent = in, .received = in, .added = in}, n);
    case REDUCE_SCATTER: return exchange((struct trade){.sent = in + peers, .received = out, .added = in + own}, n);
    case ALL_GATHER: return exchange((struct trade){.sent = in, .received = out + peers, .kept = in, .keep = out + own}, n);
    case ALL_TO_ALL:
        return exchange((struct trade){.sent = in + peers, .received = out + peers, .kept = in + own, .keep = out + own}, n);
    case BROADCAST: return broadcast(in, n, rank == c->root);
    default: fail("there is no bare loop for this call");
    }
}

int main(int argc, char **argv) {
    slots = share(2 * sizeof *slots);
    start_ranks(argc, argv, WAYS, 2);
    sweep(argv + 3);
}
