/* A kernel whose threads each make their own reads, and the check of what it leaves. */
#ifndef TESTS_LIB_JOBS_CUH
#define TESTS_LIB_JOBS_CUH

#include "tests/lib/common.cuh"

struct Job {
	uint64_t off, n;
	uint64_t at; /* in the output, with guards on both sides */
	int64_t result;
	uint64_t file; /* of a view of many */
};

constexpr size_t SMALL_BYTES = 96;

/* With `diverge`, a warp's lanes come to gnv_read() by four ways: one of them into local memory,
 * one in two calls, and one after a delay. */
static __global__ void run_jobs(gnv_view view, Job *jobs, uint8_t *out, bool diverge)
{
	Job *job = &jobs[blockIdx.x * blockDim.x + threadIdx.x];
	uint8_t *dst = out + job->at;
	uint64_t way = diverge ? job->off / 7 % 4 : 0;

	if (way == 1 && job->n <= SMALL_BYTES) {
		uint8_t local[SMALL_BYTES];

		job->result = gnv_read(view, local, job->n, job->off);
		for (int64_t i = 0; i < job->result; i++)
			dst[i] = local[i];
	} else if (way == 2) {
		uint64_t half = job->n / 2;

		job->result = gnv_read(view, dst + half, job->n - half, job->off + half);
		job->result += gnv_read(view, dst, half, job->off);
	} else {
		if (way == 3)
			__nanosleep(job->off % 5000);
		job->result = gnv_read(view, dst, job->n, job->off);
	}
}

struct Jobs {
	std::vector<Job> list;
	size_t out_bytes = 64;

	void add(uint64_t off, uint64_t n, uint64_t align = 1, uint64_t phase = 0)
	{
		list.push_back({ off, n, round_up(out_bytes, align) + phase, -1, 0 });
		out_bytes = list.back().at + n + 3;
	}

	/* Mostly rows of a few hundred bytes; some empty, long, past the end, or fit to go in
	 * place. */
	void add_ragged(size_t count, size_t file_bytes, uint64_t seed)
	{
		while (count--) {
			uint64_t off = unit_random(&seed) % (file_bytes + BLOCK);
			uint64_t kind = unit_random(&seed) % 128, n = unit_random(&seed);

			if (kind == 0)
				add(off, n % (40 * BLOCK));
			else if (kind == 1)
				add(off, n % (40 * BLOCK), BLOCK, off % BLOCK);
			else
				add(off, n % (kind < 8    ? 3 * BLOCK
					      : kind < 48 ? SMALL_BYTES
							  : 900));
		}
	}

	Job *upload() const
	{
		Job *jobs;

		CUDA_OK(cudaMalloc(&jobs, list.size() * sizeof(Job)));
		CUDA_OK(cudaMemcpy(jobs, list.data(), list.size() * sizeof(Job),
				   cudaMemcpyDefault));
		return jobs;
	}

	/* Returns the jobs in device memory. */
	Job *launch(gnv_view view, uint8_t *out, bool diverge, cudaStream_t stream = 0) const
	{
		Job *jobs = upload();

		CUDA_OK(cudaMemset(out, GUARD, out_bytes));
		run_jobs<<<(unsigned)list.size() / 128, 128, 0, stream>>>(view, jobs, out, diverge);
		CUDA_OK(cudaGetLastError());
		return jobs;
	}

	void finish(Job *jobs)
	{
		CUDA_OK(cudaMemcpy(list.data(), jobs, list.size() * sizeof(Job),
				   cudaMemcpyDefault));
		CUDA_OK(cudaFree(jobs));
	}

	void check(const uint8_t *out, const Bytes &contents) const
	{
		check_each(out, [&](const Job &) -> const Bytes & { return contents; });
	}

	template <class FileOf> void check_each(const uint8_t *out, FileOf file_of) const
	{
		Bytes want(out_bytes, GUARD);

		for (const Job &job : list) {
			const Bytes &contents = file_of(job);
			size_t off = std::min<size_t>(job.off, contents.size());
			size_t n = std::min<size_t>(job.n, contents.size() - off);

			if (job.result != (int64_t)n)
				ck_abort_msg("%zu bytes at %zu gave %zd", (size_t)job.n, off,
					     (ssize_t)job.result);
			std::copy_n(contents.data() + off, n, &want[job.at]);
		}
		expect_bytes(fetch(out, out_bytes), want);
	}
};

#endif
