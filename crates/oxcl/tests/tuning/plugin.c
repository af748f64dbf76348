/* A tuner plugin that shares no declaration with oxcl. Build it with -DVERSION=4 or 5. The size picks what it does. */

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { TREE = 0, RING = 1, PAT = 6, LL = 0, LL128 = 1, SIMPLE = 2, ALL_GATHER = 2, ALL_REDUCE = 4 };
typedef void (*Logger)(int, unsigned long, const char*, int, const char*, ...);
static int state;

static int init4(size_t ranks, size_t nodes, Logger log, void** context) {
  if (getenv("TEST_INIT_FAILS")) {
    log(2, 0x40, __FILE__, __LINE__, "no table for %zu ranks", ranks);
    return 5;
  }
  printf("init %zu %zu\n", ranks, nodes);
  *context = &state;
  return 0;
}

static int choose(void* context, int function, size_t bytes, int pipelined, float** table, int algorithms,
                  int protocols, int registered, int* channels) {
  float(*cost)[3] = (float(*)[3])table;
  if (context != &state || algorithms != 7 || protocols != 3 || *channels != 0 || cost[4][SIMPLE] != -1) abort();
  if (function == ALL_GATHER) cost[PAT][SIMPLE] = 0;
  if (function != ALL_REDUCE) return 0;
  if (bytes == 64) cost[getenv("TEST_TREE") && *getenv("TEST_TREE") ? TREE : RING][SIMPLE] = 0;
  if (bytes == 600) cost[RING][LL128] = 0;
  if (bytes == 604) *channels = 10 * pipelined + registered;
  if (bytes == 608) cost[RING][LL] = 0;
  if (bytes == 1 << 20) cost[TREE][LL] = cost[TREE][LL128] = cost[TREE][SIMPLE] = -1;
  return bytes == 608 ? 3 : 0;
}

static int destroy(void* context) {
  printf("destroy %d\n", context == &state);
  return 0;
}

#if VERSION == 4
const struct { const char* name; void *init, *choose, *destroy; } ncclTunerPlugin_v4 = {"c", init4, choose, destroy};
#else
static int init5(void** context, uint64_t id, size_t ranks, size_t nodes, Logger log, int* domains, double* constants) {
  (void)id;
  if (domains[0] != (int)nodes || domains[1] + domains[2] != (int)ranks) abort();
  for (int at = 0; at < 7 * 3 + 3 * 7 * 3 + 5 * 4 * 3; at++) constants[at] = at;
  return init4(ranks, nodes, log, context);
}
const struct { const char* name; void *init, *choose, *destroy; } ncclTunerPlugin_v5 = {"c", init5, choose, destroy};
#endif
