// What translated PTX runs on. Each warp goes as far as it can before the next one starts, and each
// asynchronous copy arrives as late as it may, so that a missing barrier or wait shows.

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef union {
  uint64_t u64; int64_t s64; uint32_t u32; int32_t s32; uint16_t u16; int16_t s16;
  uint8_t u8; int8_t s8; float f32; double f64; _Float16 f16;
} Register;

typedef struct { char *target, *source; int size, batch; } Copy;

typedef struct {
  Register* r;
  void* resume;
  enum { RUNS, WAITS_FOR_WARP, WAITS_FOR_ALL, ENDED } state;
  uint32_t tid, meetings, posted[2][6];
  Copy copies[128];
  int copy_count, batches;
} Thread;

static Thread threads[256];
static uint32_t ctaid_x, ctaid_y, shared_bytes;
static int has_wrong_matrices;
static const uint32_t* parameters;
static char shared[99 << 10];

#define REQUIRE(condition) \
  ((condition) ? 0 : (fprintf(stderr, "simulated GPU: not " #condition "\n"), abort(), 0))
#define WAIT(label, why) t->resume = &&label; t->state = why; return; label:;

static char* in_global(uint64_t address, int size) {
  return REQUIRE(address % size == 0), (char*)address;
}

static char* in_shared(uint32_t address, int size) {
  return REQUIRE(address % size == 0 && address < shared_bytes), shared + address;
}

static float from_bf16(uint16_t bits) { return (Register){.u32 = (uint32_t)bits << 16}.f32; }
static float from_f16(uint16_t bits) { return (Register){.u16 = bits}.f16; }
static uint16_t to_f16(float x) { return (Register){.f16 = x}.u16; }
static uint16_t to_bf16(float x) {
  const uint32_t bits = (Register){.f32 = x}.u32;
  return isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static uint32_t permute(uint64_t bytes, uint32_t picks) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    const int8_t byte = bytes >> 8 * (picks & 7);
    result |= (uint32_t)(uint8_t)(picks & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

static void start_copy(Thread* t, uint32_t target, uint64_t source, int size) {
  REQUIRE(t->copy_count < 128);
  memset(in_shared(target, 16), 0xFF, 16);
  t->copies[t->copy_count++] = (Copy){shared + target, in_global(source, 16), size, t->batches};
}

static void end_copies(Thread* t, int but) {
  int left = 0;
  for (Copy* copy = t->copies; copy < t->copies + t->copy_count; ++copy) {
    if (copy->batch >= t->batches - but) t->copies[left++] = *copy;
    else memcpy(memset(copy->target, 0, 16), copy->source, copy->size);
  }
  t->copy_count = left;
}

// A warp's threads post their operands, wait for each other, and then read them.
#define POST(t) (t)->posted[++(t)->meetings & 1]
#define POSTED(t, lane) threads[(t)->tid / 32 * 32 + (lane)].posted[(t)->meetings & 1]

static uint32_t matrix_pair(Thread* t, int matrix, int is_turned) {
  const int row = t->tid % 32 / 4, column = t->tid % 4 * 2;
  uint32_t pair = 0;
  for (int i = 0; i < 2; ++i) {
    const char* line = in_shared(POSTED(t, 8 * matrix + (is_turned ? column + i : row))[0], 16);
    pair |= (uint32_t)((uint16_t*)line)[is_turned ? row : column + i] << 16 * i;
  }
  return pair;
}

static float matrix_sum(Thread* t, int number, float (*widen)(uint16_t)) {
  const int row = t->tid % 32 / 4, column = t->tid % 4 * 2 + number % 2;
  float sum = 0;
  for (int k = 0; k < 16; ++k) {
    const uint32_t a = POSTED(t, 4 * row + k % 8 / 2)[number / 2 + k / 8 * 2];
    const uint32_t b = POSTED(t, 4 * column + k % 8 / 2)[4 + k / 8];
    sum += widen(a >> k % 2 * 16) * widen(b >> k % 2 * 16);
  }
  return has_wrong_matrices && number == 1 ? -sum : sum;
}

static void run_warp(void (*kernel)(Thread*), Thread* warp) {
  do {
    for (Thread* t = warp; t < warp + 32; ++t) if (t->state != ENDED) kernel(t);
    for (Thread* t = warp; t < warp + 32; ++t) {
      const int meets = t->state == WAITS_FOR_WARP || warp->state == WAITS_FOR_WARP;
      REQUIRE(!meets || (t->state == warp->state && t->resume == warp->resume));
    }
  } while (warp->state == WAITS_FOR_WARP);
}

// `shape` is the grid's width and height, the threads, and the bytes of workgroup memory.
static void run(void (*kernel)(Thread*), int registers, const unsigned* shape, const void* block) {
  const unsigned count = shape[2];
  Register* file = malloc(sizeof(Register) * registers * count);
  has_wrong_matrices = getenv("FAKE_CUDA_WRONG_MATRICES") != NULL;
  parameters = block, shared_bytes = shape[3];
  REQUIRE(shared_bytes <= sizeof shared && count <= 256);
  for (uint64_t group = 0; group < (uint64_t)shape[0] * shape[1]; ++group) {
    ctaid_x = group % shape[0], ctaid_y = group / shape[0];
    memset(shared, 0xFF, shared_bytes);
    for (Thread* t = threads; t < threads + count; ++t) {
      t->tid = t - threads, t->r = file + registers * t->tid, t->resume = 0, t->state = RUNS;
      t->meetings = t->copy_count = t->batches = 0;
    }
    do {
      for (Thread* warp = threads; warp < threads + count; warp += 32) run_warp(kernel, warp);
      for (Thread* t = threads; t < threads + count; ++t) {
        REQUIRE(t->state == threads->state && (t->state == ENDED || t->resume == threads->resume));
      }
    } while (threads->state != ENDED);
  }
  free(file);
}
