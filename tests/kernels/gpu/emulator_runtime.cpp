// Runs a grid one block at a time, with a fiber for each thread of the block.
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

struct dim3 { unsigned x, y, z; };
extern "C" { dim3 threadIdx, blockIdx, blockDim, gridDim; }

namespace {

constexpr unsigned MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };

struct Fiber {
    jmp_buf resume;
    bool started;
    State state;
    unsigned mask;
    unsigned long long offered;
};

Fiber fibers[MOST_THREADS];
unsigned long long exchanged[32];
jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
const char* fault;

void suspend(State state) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.state = state;
    if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void serve_blocks() {
    for (;;) {
        kernel(arguments);
        suspend(FINISHED);
    }
}

// ucontext only starts a fiber: it makes a system call at each switch, and _longjmp makes none.
void resume(unsigned thread) {
    static char* const stacks = static_cast<char*>(malloc(MOST_THREADS * STACK_BYTES));
    Fiber& fiber = fibers[thread];
    threadIdx = {thread, 0, 0};
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.resume, 1);
    fiber.started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + thread * STACK_BYTES;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve_blocks, 0);
    setcontext(&context);
}

// Runs a warp until each of its lanes has finished or waits for the block.
void run_warp(unsigned first, bool backwards) {
    const unsigned lanes = blockDim.x - first < 32 ? blockDim.x - first : 32;
    while (!fault) {
        unsigned waiting = 0, awaited = 0;
        for (unsigned step = 0; step < lanes; ++step) {
            const unsigned lane = backwards ? lanes - 1 - step : step;
            Fiber& fiber = fibers[first + lane];
            if (fiber.state == READY) resume(first + lane);
            if (fiber.state == AT_WARP_BARRIER) waiting |= 1u << lane, awaited |= fiber.mask;
        }
        if (!waiting) return;
        if (awaited != waiting) fault = "the lanes that reach a shuffle are not those in its mask";
        for (unsigned lane = 0; lane < lanes; ++lane) {
            exchanged[lane] = fibers[first + lane].offered;
            if (waiting >> lane & 1) fibers[first + lane].state = READY;
        }
    }
}

// Each warp runs as far ahead as it may, in either order, so a missing barrier gives a wrong result.
void run_block(bool backwards) {
    const unsigned warps = (blockDim.x + 31) / 32;
    while (!fault) {
        for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].state = READY;
        for (unsigned step = 0; step < warps; ++step) run_warp(32 * (backwards ? warps - 1 - step : step), backwards);
        unsigned finished = 0;
        for (unsigned thread = 0; thread < blockDim.x; ++thread) finished += fibers[thread].state == FINISHED;
        if (finished == blockDim.x) return;
        if (finished && !fault) fault = "only some threads of a block reach __syncthreads";
    }
}

}  // namespace

extern "C" {

void __syncthreads() { suspend(AT_BLOCK_BARRIER); }

const unsigned long long* emulator_exchange(unsigned mask, unsigned long long word) {
    fibers[threadIdx.x].mask = mask;
    fibers[threadIdx.x].offered = word;
    suspend(AT_WARP_BARRIER);
    return exchanged;
}

// Called by code built with -fsanitize=alignment, ahead of an access that a GPU would refuse.
void __ubsan_handle_type_mismatch_v1(void*, void*) {
    fault = "misaligned address";
    suspend(FINISHED);
}

// Returns what went wrong, or null.
const char* emulator_launch(void (*entry)(void**), unsigned x, unsigned y, unsigned z, unsigned threads, void** addresses) {
    if (!threads || threads > MOST_THREADS || x >> 31 || y >> 16 || z >> 16) return "invalid launch configuration";
    kernel = entry, arguments = addresses, fault = nullptr;
    gridDim = {x, y, z}, blockDim = {threads, 1, 1};
    for (unsigned long long block = 0; block < 1ull * x * y * z && !fault; ++block) {
        blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
        run_block(block % 2);
    }
    if (fault) for (Fiber& fiber : fibers) fiber.started = false;  // drops those left in mid-kernel
    return fault;
}

}
