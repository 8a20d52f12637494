/* The I/O virtual addresses that the process's controllers share.
 *
 * They are dealt in rising order, with a gap after each mapping, so that a stale or overlong DMA
 * faults in the IOMMU and does not land in someone else's memory.
 *
 * They also keep clear of PCI's own addresses, which VFIO would let us use: a switch may send a DMA
 * to one of those across to a neighbour, and never up to the IOMMU. */
#include "driver/nvme/iova.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/units.h"
#include "common/util.h"
#include "driver/nvme/ctrl.h"

/* Above the interrupt window and 32-bit BARs; below the width that any controller lacks. */
#define IOVA_START (4 * GIB)
#define IOVA_END (64 * TIB)
/* Unmapping can leave the IOMMU's page tables allocated, 4 KiB for each 2 MiB ever used. So the
 * addresses go round after this much, and twice what is mapped. */
#define LAP_BYTES (64 * GIB)
#define GAP_BYTES (64 * KIB)

struct mapping {
	TAILQ_ENTRY(mapping) link;
	uint64_t iova;
	uint64_t len_bytes;
	bool counted;
	bool unusable; /* no mapping, but a range to keep clear of; these may overlap anything */
};

/* `lock` guards the rest, and is never held while the IOMMU maps: pinning takes time. */
static struct {
	pthread_mutex_t lock;
	TAILQ_HEAD(, mapping) mappings; /* by address */
	uint64_t cursor;
	uint64_t lap_bytes; /* dealt since the cursor last went back */
	bool incomplete;    /* memory ran out for an unusable range */
	uint32_t ncounted;
	uint64_t counted_bytes;
} space = { .lock = PTHREAD_MUTEX_INITIALIZER, .mappings = TAILQ_HEAD_INITIALIZER(space.mappings) };

static void insert(struct mapping *new, struct mapping *next)
{
	if (next)
		TAILQ_INSERT_BEFORE(next, new, link);
	else
		TAILQ_INSERT_TAIL(&space.mappings, new, link);
}

static void avoid(uint64_t first, uint64_t last)
{
	struct mapping *new, *next;

	if (last < IOVA_START || first >= IOVA_END)
		return;
	new = malloc(sizeof(*new));
	if (!new) {
		space.incomplete = true;
		return;
	}
	*new = (struct mapping){ .iova = first,
				 .len_bytes = MIN(last, IOVA_END) + 1 - first,
				 .unusable = true };
	TAILQ_FOREACH(next, &space.mappings, link)
		if (next->iova > first)
			break;
	insert(new, next);
}

void nvme_dma_survey(const struct ssd *ssd)
{
	struct mapping *old, *next;

	pthread_mutex_lock(&space.lock);
	for (old = TAILQ_FIRST(&space.mappings); old; old = next) {
		next = TAILQ_NEXT(old, link);
		if (old->unusable) {
			TAILQ_REMOVE(&space.mappings, old, link);
			free(old);
		}
	}
	space.incomplete = false;
	ssd->bus->iommu->list_unusable(avoid);
	pthread_mutex_unlock(&space.lock);
}

/* Puts `new` in the first hole from `start` on that holds it. */
static bool place(struct mapping *new, uint64_t start)
{
	uint64_t align = new->len_bytes >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : GAP_BYTES;
	struct mapping *next;

	new->iova = round_up(start, align);
	TAILQ_FOREACH(next, &space.mappings, link) {
		if (new->iova + new->len_bytes + GAP_BYTES <= next->iova)
			break;
		new->iova =
			MAX(new->iova, round_up(next->iova + next->len_bytes + GAP_BYTES, align));
	}
	if (new->iova + new->len_bytes > IOVA_END)
		return false;
	insert(new, next);
	space.lap_bytes += new->len_bytes + GAP_BYTES;
	space.cursor = new->iova + new->len_bytes + GAP_BYTES;
	space.ncounted += new->counted;
	space.counted_bytes += new->counted ? new->len_bytes : 0;
	return true;
}

static struct mapping *reserve(uint64_t len_bytes, bool counted)
{
	struct mapping *new = len_bytes < IOVA_END ? malloc(sizeof(*new)) : NULL;
	bool placed;

	if (!new)
		return NULL;
	*new = (struct mapping){ .len_bytes = len_bytes, .counted = counted };
	pthread_mutex_lock(&space.lock);
	if (space.lap_bytes > LAP_BYTES + 2 * space.counted_bytes)
		space.cursor = space.lap_bytes = 0;
	placed = !space.incomplete &&
		 (place(new, MAX(IOVA_START, space.cursor)) || place(new, IOVA_START));
	pthread_mutex_unlock(&space.lock);
	if (placed)
		return new;
	free(new);
	return NULL;
}

static void release(struct mapping *mapping)
{
	pthread_mutex_lock(&space.lock);
	TAILQ_REMOVE(&space.mappings, mapping, link);
	space.ncounted -= mapping->counted;
	space.counted_bytes -= mapping->counted ? mapping->len_bytes : 0;
	pthread_mutex_unlock(&space.lock);
	free(mapping);
}

static int explain(const struct ssd *ssd, int err, uint64_t len_bytes, struct diag *diag)
{
	struct rlimit limit;

	if (err == -ENOMEM && !getrlimit(RLIMIT_MEMLOCK, &limit) && limit.rlim_cur != RLIM_INFINITY)
		return diag_set(
			diag, err,
			"%s: cannot pin %s more for DMA within the locked-memory limit of %s; "
			"raise it (`ulimit -l unlimited`, or LimitMEMLOCK=infinity) before "
			"mounting",
			ssd->name, units_size(len_bytes).text, units_size(limit.rlim_cur).text);
	return diag_set(
		diag, err, "%s: cannot map %s for DMA: %s", ssd->name, units_size(len_bytes).text,
		err == -ENOSPC ? "the IOMMU has no room for more mappings" : strerror(-err));
}

static int map(const struct ssd *ssd, void *addr, uint64_t len_bytes, bool counted, uint64_t *iova,
	       struct diag *diag)
{
	const struct nvme_iommu *iommu = ssd->bus->iommu;
	struct mapping *mapping;
	int err;

	if (!len_bytes || ((uintptr_t)addr | len_bytes) % (uint64_t)getpagesize())
		return diag_set(diag, -EINVAL, "%s: memory for DMA must be whole pages", ssd->name);
	mapping = reserve(len_bytes, counted);
	if (!mapping)
		return explain(ssd, -ENOSPC, len_bytes, diag);
	err = iommu->map(addr, len_bytes, mapping->iova);
	if (err) {
		release(mapping);
		return explain(ssd, err, len_bytes, diag);
	}
	*iova = mapping->iova;
	return 0;
}

int ssd_map(struct ssd *ssd, void *addr, size_t len_bytes, uint64_t *iova, struct diag *diag)
{
	return map(ssd, addr, len_bytes, true, iova, diag);
}

void ssd_unmap(struct ssd *ssd, uint64_t iova)
{
	struct mapping *mapping;

	pthread_mutex_lock(&space.lock);
	TAILQ_FOREACH(mapping, &space.mappings, link)
		if (mapping->iova == iova && !mapping->unusable)
			break;
	pthread_mutex_unlock(&space.lock);
	if (!mapping)
		return;
	ssd->bus->iommu->unmap(iova, mapping->len_bytes);
	release(mapping);
}

int nvme_dma_alloc(const struct ssd *ssd, uint64_t len_bytes, struct nvme_dma *out,
		   struct diag *diag)
{
	void *addr;
	int err;

	len_bytes = round_up(len_bytes, (uint64_t)getpagesize());
	addr = mmap(NULL, len_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (addr == MAP_FAILED)
		return diag_set(diag, -ENOMEM, "%s: out of memory", ssd->name);
	/* After a fork, copy-on-write could leave us with pages that the SSD can't see. */
	madvise(addr, len_bytes, MADV_DONTFORK);
	nodes_place_memory(addr, len_bytes, ssd->dev.nodes);
	err = map(ssd, addr, len_bytes, false, &out->iova, diag);
	if (err) {
		munmap(addr, len_bytes);
		return err;
	}
	out->addr = addr;
	out->len_bytes = len_bytes;
	return 0;
}

void nvme_dma_free(struct ssd *ssd, struct nvme_dma *dma)
{
	if (!dma->addr)
		return;
	ssd_unmap(ssd, dma->iova);
	munmap(dma->addr, dma->len_bytes);
	dma->addr = NULL;
}

void nvme_dma_count(struct ssd_status *status)
{
	pthread_mutex_lock(&space.lock);
	status->mappings = space.ncounted;
	status->mapped_bytes = space.counted_bytes;
	pthread_mutex_unlock(&space.lock);
}
