/* checkpoint FILE STEPS: resumes from FILE, trains for STEPS more steps, and saves after each, from
 * a kernel. Kill it or cut the power at any moment: FILE holds one whole step, never a mix. */
#include <cstdlib>
#include <cstring>
#include <libgen.h>
#include <string>
#include <unistd.h>

#include "example.cuh"

constexpr size_t NWEIGHTS = 1 << 19, TILE_BYTES = 256 << 10;

struct State {
	uint32_t step;
	uint32_t weights[NWEIGHTS];
};

__global__ void train(State *state)
{
	for (uint32_t i = threadIdx.x; i < NWEIGHTS; i += blockDim.x)
		state->weights[i] += i;
	if (!threadIdx.x)
		state->step++;
}

__global__ void store(gnv_view view, const char *src, size_t n)
{
	const size_t off = blockIdx.x * TILE_BYTES;

	gnv_write_block(view, src + off, n - off < TILE_BYTES ? n - off : TILE_BYTES, off);
}

/* On a gpunvme volume the kernel fills fresh blocks, and gnv_view_put() swaps them in at once. */
static void overwrite(gnv_file *file, const State *state)
{
	gnv_view view;

	check(gnv_view_get_writable(file, 0, sizeof(*state), NULL, &view));
	store<<<(sizeof(*state) - 1) / TILE_BYTES + 1, 128>>>(view, (const char *)state,
							      sizeof(*state));
	check(cudaGetLastError());
	check(gnv_view_put(view, NULL));
	check(gnv_fsync(file));
}

/* On the `local` path writes are not atomic, so write another file and rename it. */
static void replace(std::string path, const State *state)
{
	const std::string draft = path + ".new";
	gnv_file *file;
	int folder;

	check(gnv_open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0, &file));
	overwrite(file, state);
	gnv_close(file);
	if (rename(draft.c_str(), path.c_str()))
		err(1, "%s", path.c_str());
	folder = open(dirname(path.data()), O_RDONLY);
	if (folder < 0 || fsync(folder) || close(folder))
		err(1, "the folder of %s", draft.c_str());
}

int main(int argc, char **argv)
{
	const long nsteps = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
	gnv_file *file;
	State *state;

	if (nsteps < 1)
		errx(2, "usage: checkpoint FILE STEPS");
	find_gpu();
	check(gnv_open(argv[1], O_RDWR | O_CREAT, 0, &file));
	check(gnv_mem_alloc(file, sizeof(*state), GNV_MEMORY_DEVICE, (void **)&state));
	check(cudaMemset(state, 0, sizeof(*state)));
	if (gnv_size(file) && gnv_size(file) != sizeof(*state))
		errx(1, "%s: not a checkpoint; name a new file", argv[1]);
	check(gnv_pread(file, state, sizeof(*state), 0));

	for (long i = 0; i < nsteps; i++) {
		uint32_t step;

		train<<<1, 256>>>(state);
		if (strcmp(gnv_path_name(file), "local") != 0)
			overwrite(file, state);
		else
			replace(argv[1], state);
		check(cudaMemcpy(&step, &state->step, sizeof(step), cudaMemcpyDeviceToHost));
		printf("saved step %u\n", step);
		fflush(stdout);
	}
	gnv_mem_free(state);
	gnv_close(file);
}
