/* Fibers: a hand-written switch on x86-64, and swapcontext() elsewhere. */
#include "gpu/sim/fiber.h"

#include <atomic>
#include <cstring>
#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define __sanitizer_start_switch_fiber(save, stack, size) (void)(save)
#define __sanitizer_finish_switch_fiber(save, stack, size) (void)(save)
#define ASAN_UNPOISON_MEMORY_REGION(start, size)
#endif

#ifdef __x86_64__
extern "C" __attribute__((visibility("hidden"))) void simt_switch_stack(void **save, void *resume);

/* Saves what the ABI has a callee preserve, but for the floating-point modes: no lane sets them. */
asm(".pushsection .text\n"
    ".type simt_switch_stack, @function\n"
    "simt_switch_stack:\n"
    "	push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "	mov %rsp, (%rdi)\n"
    "	mov %rsi, %rsp\n"
    "	pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "	ret\n"
    ".size simt_switch_stack, . - simt_switch_stack\n"
    ".popsection");
static const bool use_ucontext = simt::portable();
#else
constexpr bool use_ucontext = true;
#define simt_switch_stack(save, resume) abort()
#endif

namespace simt
{
/* Only the pages that a lane touches cost memory. */
constexpr size_t STACK_BYTES = 256 << 10;
constexpr size_t GUARD_BYTES = 64 << 10;
constexpr size_t SPARE_BYTES = 512; /* for the calls that a lane makes between its switches */
constexpr int SAVED_REGISTERS = 6;

static std::atomic<void (*)()> entry_function;

static void start()
{
	__sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
	entry_function.load()();
}

static void *first_context(char *stack, char *top)
{
	auto *context = reinterpret_cast<ucontext_t *>(top - round_up(sizeof(ucontext_t), 64));

	getcontext(context);
	context->uc_stack.ss_sp = stack;
	context->uc_stack.ss_size = reinterpret_cast<char *>(context) - stack;
	makecontext(context, start, 0);
	return context;
}

/* Zeroed registers, then start() to return to, then a null return address to end backtraces. */
static void *first_frame(char *top)
{
	void **frame = reinterpret_cast<void **>(top) - 2;

	frame[0] = reinterpret_cast<void *>(start);
	return frame - SAVED_REGISTERS;
}

Fiber fiber_of_thread()
{
	pthread_attr_t attr;
	void *stack;
	size_t size;

	if (pthread_getattr_np(pthread_self(), &attr))
		die("cannot find the thread's stack");
	pthread_attr_getstack(&attr, &stack, &size);
	pthread_attr_destroy(&attr);
	return { nullptr, { (uintptr_t)stack, size } };
}

Fiber fiber_create(void (*entry)())
{
	static std::atomic<unsigned> count;
	void *map = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_NONE,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
	char *stack = static_cast<char *>(map) + GUARD_BYTES;

	if (map == MAP_FAILED || mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE))
		die("no memory for a lane's stack: %s; lower GNV_SIMT_RESIDENT_BLOCKS",
		    strerror(errno));
	/* Staggered, or the tops of all stacks would compete for the same cache sets. */
	char *top = stack + STACK_BYTES - count++ * 7 % 48 * 64;

	entry_function = entry;
	return { use_ucontext ? first_context(stack, top) : first_frame(top),
		 { (uintptr_t)stack, STACK_BYTES } };
}

void fiber_destroy(const Fiber &fiber)
{
	ASAN_UNPOISON_MEMORY_REGION((void *)fiber.stack.start, STACK_BYTES);
	munmap((void *)(fiber.stack.start - GUARD_BYTES), GUARD_BYTES + STACK_BYTES);
}

/* The odd cache line staggers the stacks. */
static size_t packed_stack_bytes()
{
#if defined(__SANITIZE_ADDRESS__) || !defined(__OPTIMIZE__)
	return (64 << 10) + 64;
#else
	return (use_ucontext ? 32 << 10 : 4 << 10) + 64;
#endif
}

PackedFibers::PackedFibers(size_t count) : memory{ 0, count * packed_stack_bytes() }
{
	void *map = mmap(nullptr, memory.size, PROT_READ | PROT_WRITE,
			 MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (map == MAP_FAILED)
		die("no memory for %zu lanes' stacks: %s", count, strerror(errno));
	if (packed_stack_bytes() < 2 * page_bytes()) /* so that most pages are touched anyway */
		madvise(map, memory.size, MADV_HUGEPAGE);
	memory.start = (uintptr_t)map;
}

PackedFibers::~PackedFibers()
{
	ASAN_UNPOISON_MEMORY_REGION((void *)memory.start, memory.size);
	munmap((void *)memory.start, memory.size);
}

Fiber PackedFibers::take(void (*entry)())
{
	size_t size = packed_stack_bytes();
	char *stack = (char *)memory.start + ntaken++ * size;

	entry_function = entry;
	return { use_ucontext ? first_context(stack, stack + size) : first_frame(stack + size),
		 { (uintptr_t)stack, size } };
}

void fiber_check_room(const Fiber &running)
{
	if ((uintptr_t)__builtin_frame_address(0) < running.stack.start + SPARE_BYTES)
		die("a lane has outgrown its stack of %zu bytes", running.stack.size);
}

__attribute__((noinline)) static void switch_context(void **save, void *resume)
{
	ucontext_t here = {};

	*save = &here;
	swapcontext(&here, static_cast<ucontext_t *>(resume));
} // NOLINT(clang-analyzer-core.StackAddressEscape): used only while this frame is suspended

void fiber_switch(Fiber &from, const Fiber &to)
{
	void *fake_stack = nullptr;

	__sanitizer_start_switch_fiber(&fake_stack, (void *)to.stack.start, to.stack.size);
	if (use_ucontext)
		switch_context(&from.saved, to.saved);
	else
		simt_switch_stack(&from.saved, to.saved);
	__sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

__attribute__((no_sanitize("address"))) uint64_t fiber_call_chain(const Fiber &running)
{
	struct Frame {
		const Frame *caller;
		uintptr_t return_address;
	};
	auto *frame = static_cast<const Frame *>(__builtin_frame_address(0));
	uint64_t hash = 0;

	while (running.stack.holds((uintptr_t)frame, sizeof(*frame))) {
		hash = (hash ^ frame->return_address) * 0x9e3779b97f4a7c15;
		if (frame->caller <= frame)
			break;
		frame = frame->caller;
	}
	return hash;
}
} // namespace simt
