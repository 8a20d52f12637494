/* npy_gather TABLE.npy ID...: looks rows up in a float32 embedding table that stays on disk, by IDs
 * that are on the GPU, and prints them. A cache in GPU memory keeps the rows that recur. */
#include <cstdlib>
#include <cstring>
#include <vector>

#include "example.cuh"

/* Describes the table, from a header of .npy version 1, 2 or 3. */
static gnv_rows read_header(gnv_file *file, const char *path)
{
	char header[1024] = "";
	size_t nrows, width, length = 0;
	gnv_rows rows = {};
	char close = 0;

	check(gnv_pread(file, header, sizeof(header) - 1, 0));
	const size_t length_bytes = header[6] == 1 ? 2 : 4;
	const char *text = header + 8 + length_bytes, *shape = strstr(text, "'shape': (");

	if (memcmp(header, "\x93NUMPY", 6) != 0 || !strstr(text, "'descr': '<f4'") ||
	    !strstr(text, "'fortran_order': False") || !shape ||
	    sscanf(shape, "'shape': (%zu, %zu%c", &nrows, &width, &close) != 3 || close != ')' ||
	    !nrows || !width || width > 1 << 24)
		errx(1, "%s: not a .npy of float32, in two dimensions and C order", path);
	memcpy(&length, header + 8, length_bytes);
	rows.size = sizeof(rows);
	rows.first_off = (off_t)(8 + length_bytes + length);
	rows.nrows = nrows;
	rows.row_bytes = width * sizeof(float);
	return rows;
}

int main(int argc, char **argv)
{
	gnv_view_options options = {};
	std::vector<int64_t> ids;
	gnv_file *file;
	gnv_view view;
	void *gpu_ids;

	if (argc < 3)
		errx(2, "usage: npy_gather TABLE.npy ID...");
	for (int i = 2; i < argc; i++) {
		char *end;

		ids.push_back(strtoll(argv[i], &end, 10));
		if (*end || end == argv[i])
			errx(2, "'%s' is not a row's number", argv[i]);
	}
	find_gpu();
	check(gnv_open(argv[1], O_RDONLY, 0, &file));
	gnv_rows rows = read_header(file, argv[1]);

	/* In a model the IDs come from an earlier kernel, and the rows go to a later one. */
	check(cudaMalloc(&gpu_ids, ids.size() * sizeof(ids[0])));
	check(cudaMemcpy(gpu_ids, ids.data(), ids.size() * sizeof(ids[0]), cudaMemcpyHostToDevice));
	check(cudaMalloc(&rows.dst, ids.size() * rows.row_bytes));
	rows.indices = gpu_ids;
	rows.nindices = ids.size();

	/* One view serves any number of lookups. Each is only enqueued, like a kernel. */
	options.size = sizeof(options);
	options.cache_bytes = 16 << 20;
	check(gnv_view_get(file, &options, &view));
	check(gnv_view_gather(view, &rows, NULL));
	check(gnv_view_put(view, NULL)); /* waits, and reports an ID that is outside the table */

	const size_t width = rows.row_bytes / sizeof(float);
	std::vector<float> values(ids.size() * width);

	check(cudaMemcpy(values.data(), rows.dst, ids.size() * rows.row_bytes,
			 cudaMemcpyDeviceToHost));
	for (size_t i = 0; i < values.size(); i++)
		printf("%.9g%c", values[i], (i + 1) % width ? ' ' : '\n');

	check(cudaFree(rows.dst));
	check(cudaFree(gpu_ids));
	gnv_close(file);
}
