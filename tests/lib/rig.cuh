/* A view that is put together by hand, on software controllers that the simulator steps. So a seed
 * fixes everything: the file's layout, the schedule, and the order of completions. */
#ifndef TESTS_LIB_RIG_CUH
#define TESTS_LIB_RIG_CUH

#include <deque>
#include <isa-l/crc.h>
#include <numeric>
#include <utility>

#include "simt.h"
#include "tests/lib/calls.cuh"
#include "tests/lib/views.cuh"

extern "C" {
#include "common/crypto/crc32c.h"
#include "driver/soft/controller.h"
}

/* The layout of struct signals, which only C can include. */
constexpr size_t SQ_TAIL_OFFSET = 0, CQ_HEAD_OFFSET = 64;

struct RigShape {
	uint32_t depth;
	uint32_t nqueues;
	uint32_t nmembers; /* 0: the file is a namespace, as on `proxy`. Else as on `direct` */
	bool flush;        /* a disk's data lands only when it fetches a later command */
	uint32_t first_position; /* a multiple of twice the depth */
};

/* A disk in memory that holds each request until the rig picks it. */
struct Disk {
	block_dev dev;
	soft_namespace ns;
	struct Rig *rig;
	uint8_t *data;
	std::vector<block_req> unflushed;
};

struct Rig {
	static constexpr uint64_t FILE_BLOCKS = 512, STRIPE_SHIFT = 2, FIRST_BLOCK = 3;
	static constexpr uint32_t NBUFFERS = 3;

	RigShape shape;
	uint64_t seed;
	uint32_t buffer_blocks; /* of 32, a piece of under 8 does not wait for one */
	Bytes contents;
	std::vector<gnv_extent> extents;
	std::vector<uint32_t> crcs;
	std::deque<Disk> disks;
	soft_controller *ctl = nullptr;
	std::vector<void *> allocations;
	gnv_queue *queues = nullptr;
	gnv_view_state *state = nullptr;
	gnv_file_state *file = nullptr;

	std::vector<block_req *> held;
	uint64_t nrequests = 0, nreordered = 0;
	uint64_t nrepeated = 0; /* requests that began while one at the same place was held */
	uint64_t fail_request = 0, drop_request = 0; /* counted from 1 */
	block_req *dropped = nullptr;
	uint64_t fail_every = 0; /* so many requests, with a status that asks for a later retry */

	Rig(RigShape given, uint64_t given_seed)
	    : shape(given), seed(given_seed), buffer_blocks(given_seed % 3 == 1 ? 32 : 8)
	{
		simt_options options = simt_get_options();

		ck_assert_int_eq(soft_create(SOFT_OWN_PROCESS | SOFT_NO_THREAD, &ctl), 0);
		lay_out_file();
		make_view();
		options.seed = seed;
		options.virtual_clock = true;
		options.hook = [](void *rig) { ((Rig *)rig)->step(); };
		options.hook_arg = this;
		simt_set_options(&options);
	}

	~Rig()
	{
		if (dropped)
			held.push_back(dropped);
		while (!held.empty() || soft_step(ctl))
			step();
		soft_destroy(ctl);
		for (void *allocation : allocations)
			free(allocation);
	}

	template <class T> T *make(size_t count)
	{
		size_t len_bytes = round_up(count * sizeof(T) + 1, BLOCK);

		allocations.push_back(memset(aligned_alloc(BLOCK, len_bytes), 0, len_bytes));
		return (T *)allocations.back();
	}

	gnv_dma make_dma(size_t len_bytes)
	{
		auto *ptr = make<uint8_t>(len_bytes);

		return { ptr, (uintptr_t)ptr };
	}

	gnv_view view() const
	{
		return { contents.size(), file, nullptr };
	}

	uint32_t nall_queues() const
	{
		return shape.nqueues * (uint32_t)disks.size();
	}

	static void hold(block_dev *dev, block_req *req)
	{
		Rig *rig = ((Disk *)dev)->rig;

		for (const block_req &read : std::exchange(((Disk *)dev)->unflushed, {}))
			memcpy(read.buf, ((Disk *)dev)->data + read.off_bytes, read.len_bytes);
		for (const block_req *other : rig->held)
			rig->nrepeated +=
				other->dev == req->dev && other->off_bytes == req->off_bytes;
		if (++rig->nrequests == rig->drop_request)
			rig->dropped = req;
		else if (rig->nrequests == rig->fail_request ||
			 (rig->fail_every && rig->nrequests % rig->fail_every == 0))
			block_complete(req, -EIO);
		else
			rig->held.push_back(req);
	}

	void complete(size_t at)
	{
		block_req *req = held[at];
		uint8_t *data = ((Disk *)req->dev)->data + req->off_bytes;

		nreordered += at != 0;
		held.erase(held.begin() + (ptrdiff_t)at);
		if (req->op == BLOCK_WRITE)
			memcpy(data, req->buf, req->len_bytes);
		else if (shape.flush)
			((Disk *)req->dev)->unflushed.push_back(*req);
		else
			memcpy(req->buf, data, req->len_bytes);
		block_complete(req, 0);
	}

	/* Completes some requests, picked at random. */
	void step()
	{
		for (uint64_t n = unit_random(&seed) % (held.size() / 2 + 2); n && !held.empty();
		     n--)
			complete(unit_random(&seed) % held.size());
		soft_step(ctl);
		if (fail_every)
			ask_for_retries();
	}

	/* The software controller sets DNR on a disk's failures. This makes that a CRD. */
	void ask_for_retries()
	{
		const uint32_t dnr = GNV_STATUS_DNR << GNV_CQE_STATUS_SHIFT;
		const uint32_t crd = 1U << GNV_STATUS_CRD_SHIFT << GNV_CQE_STATUS_SHIFT;

		for (gnv_queue *q = queues; q < queues + nall_queues(); q++)
			for (gnv_cqe *cqe = q->cq; cqe < q->cq + q->depth; cqe++)
				if (cqe->outcome & dnr)
					cqe->outcome ^= dnr | crd;
	}

	static void locate(soft_namespace *ns, soft_run *run)
	{
		Disk *disk = container_of(ns, Disk, ns);

		run->dev = &disk->dev;
		run->off_bytes = run->block * BLOCK;
		if (disk->rig->shape.nmembers)
			return;
		for (const gnv_extent &extent : disk->rig->extents) {
			uint64_t end = extent.file_block + extent.nblocks;

			if (extent.file_block <= run->block && run->block < end) {
				run->off_bytes =
					(extent.block + run->block - extent.file_block) * BLOCK;
				run->nblocks = std::min(run->nblocks, end - run->block);
				return;
			}
		}
		run->dev = nullptr;
		run->nblocks = 1;
	}

	uint8_t *block_on_disk(uint64_t block)
	{
		uint64_t stripe = block >> STRIPE_SHIFT, within = block % (1 << STRIPE_SHIFT);

		if (!shape.nmembers)
			return disks[0].data + block * BLOCK;
		return disks[stripe % shape.nmembers].data +
		       (FIRST_BLOCK + (stripe / shape.nmembers << STRIPE_SHIFT) + within) * BLOCK;
	}

	/* Extents of 1 to 12 blocks, a quarter of them holes, placed backwards with gaps. */
	void lay_out_file()
	{
		static const block_ops ops = { hold, nullptr, nullptr, nullptr, nullptr };
		const uint64_t disk_blocks = 2 * FILE_BLOCKS + 16;
		uint64_t block = 2 * FILE_BLOCKS;

		for (uint32_t i = 0; i < std::max(shape.nmembers, 1U); i++) {
			Disk &disk = disks.emplace_back();

			disk.dev.ops = &ops;
			disk.dev.mem_align = 4;
			disk.dev.writable = true;
			disk.ns.size_bytes = (shape.nmembers ? disk_blocks : FILE_BLOCKS) * BLOCK;
			disk.ns.locate = locate;
			disk.rig = this;
			disk.data = (uint8_t *)memset(make<uint8_t>(disk_blocks * BLOCK), 0xee,
						      disk_blocks * BLOCK);
		}
		contents.resize(FILE_BLOCKS * BLOCK);
		for (uint64_t at = 0, n; at < FILE_BLOCKS; at += n) {
			n = std::min(1 + unit_random(&seed) % 12, FILE_BLOCKS - at);
			if (unit_random(&seed) % 4 == 0)
				continue;
			block -= n + 1;
			extents.push_back({ at, block, n, crcs.size() });
			unit_pattern(&contents[at * BLOCK], n * BLOCK, at * BLOCK, seed);
			for (uint64_t i = 0; i < n; i++) {
				memcpy(block_on_disk(block + i), &contents[(at + i) * BLOCK],
				       BLOCK);
				crcs.push_back(crc32c(&contents[(at + i) * BLOCK], BLOCK));
			}
		}
		contents.resize(contents.size() - unit_random(&seed) % BLOCK);
	}

	void make_queue(gnv_queue *q)
	{
		auto *signals = make<uint8_t>(BLOCK);

		q->depth = shape.depth;
		q->sq = make<gnv_sqe>(q->depth);
		q->cq = make<gnv_cqe>(q->depth);
		q->sq_doorbell = (uint32_t *)(signals + SQ_TAIL_OFFSET);
		q->cq_doorbell = (uint32_t *)(signals + CQ_HEAD_OFFSET);
		q->prp_lists = make_dma(q->depth * GNV_PRP_ENTRIES * sizeof(uint64_t));
		q->staging = make_dma(q->depth * GNV_SLOT_BLOCKS * BLOCK);
		q->buffers = make_dma(NBUFFERS * buffer_blocks * BLOCK);
		q->buffer_blocks = buffer_blocks;
		q->next_position = q->tail = q->head = shape.first_position;
		gnv_queue_init(q, NBUFFERS);
		const soft_queue_spec spec = { (uintptr_t)q->sq, (uintptr_t)q->cq,
					       (uintptr_t)signals, q->depth };

		ck_assert_int_gt(soft_queue_create(ctl, &spec), 0);
	}

	void make_view()
	{
		auto *members = make<gnv_member>(disks.size());
		auto *table = make<uint32_t>(GNV_CRC_TABLE_WORDS);
		auto *whole = make<gnv_extent>(1);

		queues = make<gnv_queue>(nall_queues());
		for (uint32_t i = 0; i < nall_queues(); i++)
			make_queue(&queues[i]);
		for (size_t i = 0; i < disks.size(); i++)
			members[i] = { &queues[i * shape.nqueues], shape.nqueues,
				       (uint32_t)soft_attach(ctl, &disks[i].ns), 0,
				       i ? 3 : GNV_PRP_ENTRIES };
		gnv_crc_table_init(table);
		whole->nblocks = FILE_BLOCKS;
		state = make<gnv_view_state>(1);
		state->abi.library = GNV_ABI;
		state->files = file = make<gnv_file_state>(1);
		state->nfiles = 1;
		file->view = state;
		file->map = { contents.size(), whole, 1, nullptr, members, 1, 0, 0, 4, 0, nullptr };
		if (shape.nmembers)
			file->map = { contents.size(),
				      extents.data(),
				      extents.size(),
				      crcs.data(),
				      members,
				      shape.nmembers,
				      STRIPE_SHIFT,
				      FIRST_BLOCK,
				      4,
				      0,
				      nullptr };
		state->crc_table = table;
		state->nports = nall_queues();
		state->ports = make<gnv_port>(nall_queues());
		for (uint32_t i = 0; i < nall_queues(); i++) {
			state->ports[i].queue = &queues[i];
			state->ports[i].timeout_ns = NS_PER_S;
			state->ports[i].crdt[0] = 1;
			state->ports[i].flush_iova = shape.flush ? make_dma(BLOCK).iova : 0;
		}
	}

	void add_cache(uint32_t nsets)
	{
		state->cache = { make<gnv_cache_set>(nsets),
				 make<uint8_t>(nsets * GNV_CACHE_WAYS * BLOCK), nsets };
	}

	/* Makes it a write view of the whole file, but only its extents may be written. */
	void make_writable()
	{
		for (Disk &disk : disks)
			disk.ns.for_writes = true;
		file->writes = make<gnv_writes>(1);
		*file->writes = { gnv_span_of(0, FILE_BLOCKS * BLOCK),
				  make<uint32_t>(FILE_BLOCKS / 32),
				  make<uint32_t>(FILE_BLOCKS / 32),
				  make<uint32_t>(FILE_BLOCKS),
				  nullptr,
				  {} };
	}

	/* Returns memory that the controllers can reach in place. */
	uint8_t *make_region(size_t len_bytes)
	{
		auto *region = make<gnv_region>(1);
		uint8_t *ptr = device_bytes(len_bytes);

		*region = { (uintptr_t)ptr, len_bytes, (uintptr_t)ptr };
		state->regions = region;
		state->nregions = 1;
		return ptr;
	}

	/* Both return the output. */
	uint8_t *run(Jobs &jobs, bool diverge)
	{
		uint8_t *out = make_region(jobs.out_bytes);

		jobs.finish(jobs.launch(view(), out, diverge));
		return out;
	}

	uint8_t *run(Jobs &jobs, How how)
	{
		uint8_t *out = make_region(jobs.out_bytes);

		run_calls(jobs, view(), out, how);
		return out;
	}

	Jobs one_byte_of_each_block(size_t njobs) const
	{
		Jobs jobs;

		while (jobs.list.size() < njobs)
			for (const gnv_extent &extent : extents)
				for (uint64_t i = 0; i < extent.nblocks && jobs.list.size() < njobs;
				     i++)
					jobs.add((extent.file_block + i) * BLOCK, 1);
		return jobs;
	}

	void expect_all_returned() const
	{
		for (const gnv_queue *q = queues; q < queues + nall_queues(); q++) {
			uint32_t nslots = 0;

			for (uint32_t word : q->free_slots)
				nslots += __builtin_popcount(word);
			ck_assert_uint_eq(nslots, q->depth - 1);
			ck_assert_uint_eq(q->nfree, q->depth - 1);
			ck_assert_uint_eq(q->async_room, q->depth / 2 - 1);
			ck_assert_uint_eq(q->async_buffers, NBUFFERS / 2);
			ck_assert_uint_eq(q->free_buffers, (1U << NBUFFERS) - 1);
			ck_assert(q->tail == q->next_position && q->head == q->tail && !q->failed);
		}
		for (uint32_t i = 0; i < state->cache.nsets * GNV_CACHE_WAYS; i++)
			ck_assert(
				!(state->cache.sets[i / GNV_CACHE_WAYS].states[i % GNV_CACHE_WAYS] &
				  ~GNV_LINE_VALID));
		ck_assert_uint_eq(count(GNV_DOORBELLS), total(&gnv_queue::nsq_doorbells));
		ck_assert_uint_eq(count(GNV_COMPLETIONS), count(GNV_COMMANDS));
	}

	uint64_t count(gnv_counter which) const
	{
		return std::accumulate(state->ports, state->ports + state->nports, uint64_t{ 0 },
				       [&](uint64_t sum, const gnv_port &port) {
					       return sum + port.counters.count[which];
				       });
	}

	uint64_t total(uint32_t gnv_queue::*counter) const
	{
		return std::accumulate(
			queues, queues + nall_queues(), uint64_t{ 0 },
			[&](uint64_t sum, const gnv_queue &q) { return sum + q.*counter; });
	}
};

#endif
