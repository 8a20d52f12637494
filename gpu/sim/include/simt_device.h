/* CUDA C++'s keywords, vector types and built-in functions, for code that runs in the simulator. */
#ifndef SIMT_DEVICE_H
#define SIMT_DEVICE_H

/* simtcc.py rewrites __global__ and __shared__. Only clang-tidy sees these definitions of them;
 * it parses the source as CUDA, in which everything may then call everything. */
#ifdef __CUDA__
/* But for the operators new and delete, which clang has already declared for the host. */
#include <exception>
#include <new>
#define __CLANG_CUDA_WRAPPERS_NEW
#pragma clang force_cuda_host_device begin
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#endif

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <type_traits>

#define __host__
#define __device__
#define __constant__
#define __managed__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline /* forcing it would only slow the build */
#define __noinline__           /* empty, since libstdc++ writes it inside __attribute__ */
#define __align__(bytes) __attribute__((aligned(bytes)))

#define SIMT_VECTORS(name, T)                                                                      \
	struct alignas(2 * sizeof(T)) name##2                                                      \
	{                                                                                          \
		T x, y;                                                                            \
	};                                                                                         \
	struct name##3                                                                             \
	{                                                                                          \
		T x, y, z;                                                                         \
	};                                                                                         \
	struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4                                 \
	{                                                                                          \
		T x, y, z, w;                                                                      \
	};                                                                                         \
	inline name##2 make_##name##2(T x, T y)                                                    \
	{                                                                                          \
		return { x, y };                                                                   \
	}                                                                                          \
	inline name##3 make_##name##3(T x, T y, T z)                                               \
	{                                                                                          \
		return { x, y, z };                                                                \
	}                                                                                          \
	inline name##4 make_##name##4(T x, T y, T z, T w)                                          \
	{                                                                                          \
		return { x, y, z, w };                                                             \
	}
SIMT_VECTORS(uchar, unsigned char)
SIMT_VECTORS(int, int)
SIMT_VECTORS(uint, unsigned)
SIMT_VECTORS(ulonglong, unsigned long long)
SIMT_VECTORS(float, float)
SIMT_VECTORS(double, double)

struct dim3 {
	unsigned x, y, z;

	constexpr dim3(unsigned nx = 1, unsigned ny = 1, unsigned nz = 1) : x(nx), y(ny), z(nz)
	{
	}
};

extern __thread uint3 threadIdx, blockIdx;
extern __thread dim3 blockDim, gridDim;
constexpr int warpSize = 32;

namespace simt
{
enum class Op : uint8_t {
	syncwarp,
	ballot,
	any,
	all,
	match_any,
	shfl,
	shfl_up,
	shfl_down,
	shfl_xor,
	reduce_add,
	reduce_and,
	reduce_or,
	reduce_xor,
	reduce_min,
	reduce_max,
};

/* The caller's place in the source, for reports. */
struct Where {
	const char *file;
	int line;

	Where(const char *f = __builtin_FILE(), int l = __builtin_LINE()) : file(f), line(l)
	{
	}
};

/* These do nothing outside a kernel. */
void switch_point();
void before_access(const void *address, size_t size_bytes);
void note_progress();
void note_atomic();
void note_fence(bool full);

uint64_t collective(Op op, unsigned mask, uint64_t value, Where where, int operand = 0,
		    int width = warpSize);
/* Returns how many threads passed true. */
int barrier(bool vote, Where where);
/* The block's copy of the variable that `key` stands for, or its dynamic memory for NULL. */
void *shared_memory(const void *key, size_t size_bytes);

template <class T> T *access(T *address)
{
	before_access(address, sizeof(T));
	return address;
}

template <class T> T &shared()
{
	static char key;

	return *static_cast<T *>(shared_memory(&key, sizeof(T)));
}

template <class To, class From> To bits(From from)
{
	To to = 0;

	static_assert(std::is_arithmetic<From>::value, "CUDA takes only numbers here");
	memcpy(&to, &from, sizeof(to) < sizeof(from) ? sizeof(to) : sizeof(from));
	return to;
}

template <class T, class Change> T update(T *address, Change change)
{
	T before, after;

	note_atomic();
	__atomic_load(access(address), &before, __ATOMIC_RELAXED);
	do
		after = change(before);
	while (!__atomic_compare_exchange(address, &before, &after, true, __ATOMIC_SEQ_CST,
					  __ATOMIC_RELAXED));
	return before;
}
} // namespace simt

unsigned __activemask();
void __nanosleep(unsigned ns);
[[noreturn]] void __trap();
long long clock64();

inline void __syncwarp(unsigned mask = ~0u, simt::Where where = {})
{
	simt::collective(simt::Op::syncwarp, mask, 0, where);
}

inline void __syncthreads(simt::Where where = {})
{
	simt::barrier(false, where);
}

inline int __syncthreads_count(int vote, simt::Where where = {})
{
	return simt::barrier(vote, where);
}

inline int __syncthreads_or(int vote, simt::Where where = {})
{
	return simt::barrier(vote, where) != 0;
}

inline int __syncthreads_and(int vote, simt::Where where = {})
{
	return simt::barrier(!vote, where) == 0;
}

template <class T> unsigned __match_any_sync(unsigned mask, T value, simt::Where where = {})
{
	return simt::collective(simt::Op::match_any, mask, simt::bits<uint64_t>(value), where);
}

/* clang-format off */
#define SIMT_COLLECTIVE(Result, op, T) \
	inline Result __##op##_sync(unsigned mask, T value, simt::Where where = {}) \
	{ return (Result)simt::collective(simt::Op::op, mask, (int64_t)value, where); }
SIMT_COLLECTIVE(unsigned, ballot, int)
SIMT_COLLECTIVE(int, any, int)
SIMT_COLLECTIVE(int, all, int)
SIMT_COLLECTIVE(unsigned, reduce_and, unsigned)
SIMT_COLLECTIVE(unsigned, reduce_or, unsigned)
SIMT_COLLECTIVE(unsigned, reduce_xor, unsigned)
SIMT_COLLECTIVE(unsigned, reduce_add, unsigned)
SIMT_COLLECTIVE(unsigned, reduce_min, unsigned)
SIMT_COLLECTIVE(unsigned, reduce_max, unsigned)
SIMT_COLLECTIVE(int, reduce_add, int)
SIMT_COLLECTIVE(int, reduce_min, int)
SIMT_COLLECTIVE(int, reduce_max, int)

#define SIMT_SHUFFLE(op) \
	template <class T> auto __##op##_sync(unsigned mask, T value, int operand, \
		int width = warpSize, simt::Where where = {}) \
	{ return simt::bits<decltype(+value)>(simt::collective(simt::Op::op, mask, \
		simt::bits<uint64_t>(+value), where, operand, width)); }
SIMT_SHUFFLE(shfl)
SIMT_SHUFFLE(shfl_up)
SIMT_SHUFFLE(shfl_down)
SIMT_SHUFFLE(shfl_xor)

/* The overloads are CUDA's own, so a uint64_t needs the same cast here as under nvcc. */
/* NOLINTBEGIN(bugprone-macro-parentheses): T is a type */
#define SIMT_ATOMIC(name, T, result) \
	inline T name(T *address, T value) \
	{ return simt::update(address, [=]([[maybe_unused]] T old) { return (T)(result); }); }
#define SIMT_INTEGER_ATOMICS(scope, T, Unsigned) \
	SIMT_ATOMIC(atomicAdd##scope, T, (Unsigned)old + value) \
	SIMT_ATOMIC(atomicSub##scope, T, (Unsigned)old - value) \
	SIMT_ATOMIC(atomicAnd##scope, T, old & value) \
	SIMT_ATOMIC(atomicOr##scope, T, old | value) \
	SIMT_ATOMIC(atomicXor##scope, T, old ^ value) \
	SIMT_ATOMIC(atomicMin##scope, T, old < value ? old : value) \
	SIMT_ATOMIC(atomicMax##scope, T, old > value ? old : value) \
	SIMT_ATOMIC(atomicExch##scope, T, value) \
	inline T atomicCAS##scope(T *address, T expected, T value) \
	{ simt::note_atomic(); return __sync_val_compare_and_swap(simt::access(address), expected, value); }
/* NOLINTEND(bugprone-macro-parentheses) */
#define SIMT_SCOPE(scope) \
	SIMT_INTEGER_ATOMICS(scope, int, unsigned) \
	SIMT_INTEGER_ATOMICS(scope, unsigned, unsigned) \
	SIMT_INTEGER_ATOMICS(scope, long long, unsigned long long) \
	SIMT_INTEGER_ATOMICS(scope, unsigned long long, unsigned long long) \
	SIMT_ATOMIC(atomicAdd##scope, float, old + value) \
	SIMT_ATOMIC(atomicAdd##scope, double, old + value) \
	SIMT_ATOMIC(atomicInc##scope, unsigned, old >= value ? 0 : old + 1) \
	inline void __threadfence##scope() \
	{ simt::note_fence(true); __atomic_thread_fence(__ATOMIC_SEQ_CST); }
SIMT_SCOPE()
SIMT_SCOPE(_block)
SIMT_SCOPE(_system)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned x, unsigned y) { return (uint64_t)x * y >> 32; }
inline unsigned __float_as_uint(float x) { return simt::bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return simt::bits<float>(x); }
inline unsigned __funnelshift_r(unsigned lo, unsigned hi, unsigned shift)
{ return ((uint64_t)hi << 32 | lo) >> (shift & 31); }
inline unsigned __funnelshift_l(unsigned lo, unsigned hi, unsigned shift)
{ return ((uint64_t)hi << 32 | lo) << (shift & 31) >> 32; }
template <class T> T __ldg(const T *address) { return *address; }
template <class T> T __ldcg(const T *address) { return *address; }
template <class T> T __ldcv(const T *address) { return *simt::access(address); }

template <class A, class B, class T = decltype(+A() + B())> T min(A a, B b)
{ return (T)b < (T)a ? b : a; }
template <class A, class B, class T = decltype(+A() + B())> T max(A a, B b)
{ return (T)a < (T)b ? b : a; }
/* clang-format on */

#endif
