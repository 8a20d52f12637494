/* Kernels that run a list of jobs through each of the device calls. */
#ifndef TESTS_LIB_CALLS_CUH
#define TESTS_LIB_CALLS_CUH

#include "tests/lib/jobs.cuh"

enum How {
	BY_THREAD,
	BY_WARP,
	BY_BLOCK,
	BY_GATHER,  /* reads only */
	BY_TICKETS, /* reads only */
	NHOWS,
	NWRITE_HOWS = BY_GATHER
};

constexpr int64_t DISAGREED = -1000; /* the callers of one job got different results */
constexpr unsigned NTICKETS = 3;

/* Which job this thread has, and whether it is the first of that job's callers. */
static __device__ size_t job_number(How how, bool *first)
{
	unsigned nwarps = (blockDim.x + 31) / 32;

	*first = how == BY_WARP ? threadIdx.x % 32 == 0 : how != BY_BLOCK || !threadIdx.x;
	if (how == BY_BLOCK)
		return blockIdx.x;
	if (how == BY_WARP)
		return blockIdx.x * nwarps + threadIdx.x / 32;
	return blockIdx.x * blockDim.x + threadIdx.x;
}

static __device__ void note_result(Job *job, bool first, int64_t result)
{
	if (first)
		job->result = result;
	__syncthreads();
	if (job->result != result)
		job->result = DISAGREED;
}

static __global__ void read_jobs(gnv_view view, Job *jobs, uint8_t *buf, How how)
{
	bool first;
	Job *job = &jobs[job_number(how, &first)];
	uint8_t *dst = buf + job->at;

	view = gnv_view_file(view, job->file);
	note_result(job, first,
		    how == BY_WARP    ? gnv_read_warp(view, dst, job->n, job->off)
		    : how == BY_BLOCK ? gnv_read_block(view, dst, job->n, job->off)
				      : gnv_gather_warp(view, dst, job->n, job->off));
}

/* Each thread holds tickets for most of its job across a barrier and a read that waits. */
static __global__ void read_jobs_by_tickets(gnv_view view, Job *jobs, uint8_t *buf)
{
	Job *job = &jobs[blockIdx.x * blockDim.x + threadIdx.x];
	uint64_t part = job->n / (NTICKETS + 1), rest = NTICKETS * part;
	gnv_ticket tickets[NTICKETS];

	view = gnv_view_file(view, job->file);
#pragma unroll 1
	for (unsigned i = 0; i < NTICKETS; i++)
		tickets[i] =
			gnv_read_async(view, buf + job->at + i * part, part, job->off + i * part);
	__syncthreads();
	job->result = gnv_read(view, buf + job->at + rest, job->n - rest, job->off + rest);
#pragma unroll 1
	for (unsigned i = 0; i < 2 * NTICKETS; i++) { /* backwards, and each of them twice */
		ssize_t result = gnv_await(&tickets[NTICKETS - 1 - i / 2]);

		if (i % 2 && job->result >= 0)
			job->result = result < 0 ? result : job->result + result;
	}
}

static __global__ void write_jobs(gnv_view view, Job *jobs, uint8_t *buf, How how)
{
	bool first;
	Job *job = &jobs[job_number(how, &first)];
	const uint8_t *src = buf + job->at;

	note_result(job, first,
		    how == BY_WARP    ? gnv_write_warp(view, src, job->n, job->off)
		    : how == BY_BLOCK ? gnv_write_block(view, src, job->n, job->off)
				      : gnv_write(view, src, job->n, job->off));
}

/* Starts a read of a block for each thread, and awaits none. */
static __global__ void leak_tickets(gnv_view view, uint8_t *buf)
{
	size_t at = ((size_t)blockIdx.x * blockDim.x + threadIdx.x) * BLOCK;

	gnv_read_async(view, buf + at, BLOCK, (off_t)at);
}

/* Runs the jobs, padded with empty ones to fill the last block, and leaves them their results.
 * BY_THREAD reads need blocks of 128 threads. */
inline void run_calls(Jobs &jobs, gnv_view view, uint8_t *buf, How how, bool writes = false,
		      unsigned nthreads = 128)
{
	size_t per_block = how == BY_BLOCK ? 1 : how == BY_WARP ? (nthreads + 31) / 32 : nthreads;
	size_t count = jobs.list.size();

	jobs.list.resize(round_up(count, per_block));
	unsigned nblocks = (unsigned)(jobs.list.size() / per_block);
	Job *list = jobs.upload();

	if (!writes)
		CUDA_OK(cudaMemset(buf, GUARD, jobs.out_bytes));
	if (writes)
		write_jobs<<<nblocks, nthreads>>>(view, list, buf, how);
	else if (how == BY_THREAD)
		run_jobs<<<nblocks, nthreads>>>(view, list, buf, true);
	else if (how == BY_TICKETS)
		read_jobs_by_tickets<<<nblocks, nthreads>>>(view, list, buf);
	else
		read_jobs<<<nblocks, nthreads>>>(view, list, buf, how);
	CUDA_OK(cudaGetLastError());
	jobs.finish(list);
	jobs.list.resize(count);
}

inline long count_results(const Jobs &jobs, int64_t result)
{
	return std::count_if(jobs.list.begin(), jobs.list.end(),
			     [&](const Job &job) { return job.result == result; });
}

#endif
