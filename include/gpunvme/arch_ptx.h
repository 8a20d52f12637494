/* The accesses that CUDA C has no plain spelling for. All the assembly is here. */
#ifndef GPUNVME_ARCH_PTX_H
#define GPUNVME_ARCH_PTX_H

GNV_INLINE uint32_t gnv_load_relaxed(const uint32_t *word)
{
	uint32_t value;

	asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
	return value;
}

GNV_INLINE uint64_t gnv_load_relaxed_64(const uint64_t *word)
{
	uint64_t value;

	asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
	return value;
}

GNV_INLINE uint32_t gnv_load_relaxed_system(const uint32_t *word)
{
	uint32_t value;

	asm volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
	return value;
}

GNV_INLINE uint32_t gnv_load_acquire(const uint32_t *word)
{
	uint32_t value;

	asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
	return value;
}

GNV_INLINE uint32_t gnv_load_acquire_system(const uint32_t *word)
{
	uint32_t value;

	asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
	return value;
}

GNV_INLINE void gnv_store_relaxed(uint32_t *word, uint32_t value)
{
	asm volatile("st.relaxed.gpu.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

GNV_INLINE void gnv_store_relaxed_64(uint64_t *word, uint64_t value)
{
	asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

GNV_INLINE void gnv_store_release(uint32_t *word, uint32_t value)
{
	asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1202
#define GNV_STORE_MMIO "st.mmio.relaxed.sys.global.u32"
#else
#define GNV_STORE_MMIO "st.volatile.global.u32" /* the nearest that older PTX has */
#endif

/* Exactly one store, never merged with another or replayed. */
GNV_INLINE void gnv_store_doorbell(uint32_t *doorbell, uint32_t value)
{
	size_t address = __cvta_generic_to_global(doorbell);

	asm volatile(GNV_STORE_MMIO " [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

/* To global memory. The thread does not wait for it, as it would for atomicAdd(). */
GNV_INLINE void gnv_counter_add(unsigned long long *counter, uint64_t value)
{
	size_t address = __cvta_generic_to_global(counter);

	asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(value));
}

/* Enough around an atomic that hands something over. __threadfence() is the dearer fence.sc, which
 * only a store followed by a load of another word needs. */
GNV_INLINE void gnv_fence_acq_rel(void)
{
	asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

GNV_INLINE uint64_t gnv_now_ns(void)
{
	uint64_t ns;

	asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
	return ns;
}

/* Volatile, or it and the masks made from it would each hold a register throughout a call. */
GNV_INLINE uint32_t gnv_lane(void)
{
	uint32_t lane;

	asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
	return lane;
}

#endif
