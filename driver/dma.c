/* Shared memory for DMA, on sealed memfds. */
#include "driver/dma.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/util.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1 */
#endif

/* Maps on a huge page's boundary, or the kernel could not use huge pages for it. */
static int map_aligned(struct dma_region *region, int fd, uint64_t off_bytes, size_t len_bytes,
		       int prot)
{
	size_t whole_bytes = round_up(len_bytes, (uint64_t)getpagesize());
	uint8_t *area, *start;

	*region = (struct dma_region){ .fd = -1 };
	if (!len_bytes || len_bytes > SIZE_MAX / 2)
		return -EINVAL;
	area = mmap(NULL, whole_bytes + HUGE_PAGE_BYTES, PROT_NONE,
		    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (area == MAP_FAILED)
		return -errno;
	start = (uint8_t *)round_up((uintptr_t)area, HUGE_PAGE_BYTES);
	if (mmap(start, len_bytes, prot, MAP_SHARED | MAP_FIXED, fd, (off_t)off_bytes) ==
	    MAP_FAILED) {
		int err = -errno;

		munmap(area, whole_bytes + HUGE_PAGE_BYTES);
		return err;
	}
	if (start > area)
		munmap(area, (size_t)(start - area));
	munmap(start + whole_bytes, HUGE_PAGE_BYTES - (size_t)(start - area));
	madvise(start, len_bytes, MADV_DONTFORK);
	madvise(start, len_bytes, MADV_HUGEPAGE);
	region->ptr = start;
	region->len_bytes = len_bytes;
	return 0;
}

/* Shared memory seldom gets huge pages by default. Collapsing needs one small page in each. */
static int commit_huge(const struct dma_region *region)
{
	for (size_t off = 0; off + HUGE_PAGE_BYTES <= region->len_bytes; off += HUGE_PAGE_BYTES)
		region->ptr[off] = 0;
	madvise(region->ptr, round_down(region->len_bytes, HUGE_PAGE_BYTES), MADV_COLLAPSE);
	while (fallocate(region->fd, 0, 0, (off_t)region->len_bytes))
		if (errno != EINTR)
			return errno == EOPNOTSUPP ? 0 : -ENOMEM;
	return 0;
}

int dma_create(struct dma_region *region, const char *name, size_t len_bytes)
{
	struct rlimit limit;
	int fd, err;

	*region = (struct dma_region){ .fd = -1 };
	/* A memfd is never refused for its size: filling it would summon the OOM killer. */
	if (len_bytes >= ram_bytes())
		return -ENOMEM;
	if (!getrlimit(RLIMIT_FSIZE, &limit) && len_bytes > limit.rlim_cur)
		return -EFBIG; /* and no SIGXFSZ */
	fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (fd < 0)
		return -errno;
	if (ftruncate(fd, (off_t)len_bytes) || fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW))
		err = -errno;
	else
		err = map_aligned(region, fd, 0, len_bytes, PROT_READ | PROT_WRITE);
	if (err) {
		close(fd);
		return err;
	}
	region->fd = fd;
	return 0;
}

int dma_create_bulk(struct dma_region *region, const char *name, size_t len_bytes, node_set nodes)
{
	int err = dma_create(region, name, len_bytes);

	if (err)
		return err;
	nodes_place_memory(region->ptr, len_bytes, nodes);
	err = commit_huge(region);
	if (err)
		dma_release(region);
	return err;
}

int dma_attach(struct dma_region *region, int fd, size_t len_bytes, bool writable)
{
	int seals = fcntl(fd, F_GET_SEALS);
	struct statfs fs;
	struct stat st;

	/* hugetlbfs has seals too, but a fault there is SIGBUS when its pool is empty. */
	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(fd, &fs) || fs.f_type != TMPFS_MAGIC ||
	    fstat(fd, &st) || (uint64_t)st.st_size < len_bytes)
		return -EINVAL;
	return map_aligned(region, fd, 0, len_bytes, PROT_READ | (writable ? PROT_WRITE : 0));
}

int dma_attach_device(struct dma_region *region, int fd, uint64_t off_bytes, size_t len_bytes)
{
	return map_aligned(region, fd, off_bytes, len_bytes, PROT_READ | PROT_WRITE);
}

void dma_keep_sparse(const struct dma_region *region)
{
	madvise(region->ptr, region->len_bytes, MADV_NOHUGEPAGE);
}

void dma_close_fd(struct dma_region *region)
{
	close_if_open(region->fd);
	region->fd = -1;
}

void dma_retire(struct dma_region *region)
{
	if (region->ptr)
		(void)mmap(region->ptr, region->len_bytes, PROT_NONE,
			   MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	region->len_bytes = 0; /* so that nothing is unmapped */
}

void dma_release(struct dma_region *region)
{
	if (!region->ptr)
		return;
	munmap(region->ptr, region->len_bytes);
	dma_close_fd(region);
	region->ptr = NULL;
}
