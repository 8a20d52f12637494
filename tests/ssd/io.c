/* The emulated SSD's I/O commands, on its image file. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/ssd/emulator.h"

static bool is_transfer(const struct gnv_sqe *sqe)
{
	return sqe->opcode == nvme_cmd_read || sqe->opcode == nvme_cmd_write;
}

static uint64_t first_lba(const struct gnv_sqe *sqe)
{
	return (uint64_t)sqe->cdw11 << 32 | sqe->cdw10;
}

static uint64_t count_lbas(const struct gnv_sqe *sqe)
{
	return (sqe->cdw12 & 0xffff) + 1;
}

static bool is_on_the_medium(const struct emulator *ssd, uint64_t lba, uint64_t nlbas)
{
	uint64_t end = ssd->image_bytes >> ssd->control->lba_shift;

	return lba <= end && nlbas <= end - lba;
}

uint64_t emulator_data_bytes(const struct emulator *ssd, const struct gnv_sqe *sqe)
{
	return is_transfer(sqe) ? count_lbas(sqe) << ssd->control->lba_shift : 0;
}

uint16_t emulator_prepare_io(struct emulator *ssd, struct emulator_command *command)
{
	const struct ssd_control *control = ssd->control;
	const struct gnv_sqe *sqe = &command->sqe;
	uint64_t len_bytes = emulator_data_bytes(ssd, sqe);

	if (sqe->nsid != control->nsid)
		return NVME_SC_INVALID_NS;
	if (!is_transfer(sqe) || command->spans)
		return NVME_SC_SUCCESS;
	if (control->mdts && len_bytes > (uint64_t)GNV_PAGE_BYTES << control->mdts)
		return NVME_SC_INVALID_FIELD;
	if (!is_on_the_medium(ssd, first_lba(sqe), count_lbas(sqe)))
		return NVME_SC_LBA_RANGE;
	command->spans = calloc(PRP_MAX_SPANS(len_bytes), sizeof(*command->spans));
	if (!command->spans)
		return NVME_SC_INTERNAL;
	return prp_walk(&emulator_machine.iommu, sqe, len_bytes, command->spans, &command->nspans);
}

static bool has_media_error(struct emulator *ssd, const struct gnv_sqe *sqe)
{
	struct ssd_control *control = ssd->control;

	return emulator_count_down(&control->fail_command) == 1 ||
	       (control->bad_nlbas && first_lba(sqe) < control->bad_lba + control->bad_nlbas &&
		control->bad_lba < first_lba(sqe) + count_lbas(sqe));
}

static uint16_t transfer(struct emulator *ssd, const struct emulator_command *command)
{
	struct ssd_control *control = ssd->control;
	bool is_read = command->sqe.opcode == nvme_cmd_read;
	bool faulty = emulator_is_faulty(ssd, command->sq_id);
	uint16_t failure = STATUS_MEDIA(is_read ? NVME_SC_READ_ERROR : NVME_SC_WRITE_FAULT);
	off_t off = (off_t)(first_lba(&command->sqe) << control->lba_shift);

	++*(is_read ? &control->reads : &control->writes);
	*(is_read ? &control->client_reads : &control->client_writes) += command->sq_id > 1;
	if (faulty && has_media_error(ssd, &command->sqe))
		return failure;
	if (faulty && (is_read ? control->misdirect_dma : control->lose_writes))
		return NVME_SC_SUCCESS;
	for (unsigned i = 0; i < command->nspans; i++) {
		uint64_t len = command->spans[i].len_bytes;
		void *ptr =
			soft_iommu_translate(&emulator_machine.iommu, command->spans[i].iova, len);

		if (!ptr)
			return NVME_SC_DATA_XFER_ERROR;
		if ((is_read ? pread(ssd->image_fd, ptr, len, off)
			     : pwrite(ssd->image_fd, ptr, len, off)) != (ssize_t)len)
			return failure;
		control->written_bytes += is_read ? 0 : len;
		off += (off_t)len;
	}
	return NVME_SC_SUCCESS;
}

static uint16_t deallocate(struct emulator *ssd, const struct gnv_sqe *sqe)
{
	uint64_t nranges = (sqe->cdw10 & 0xff) + 1, shift = ssd->control->lba_shift, sum = 0;
	const struct nvme_dsm_range *ranges =
		soft_iommu_translate(&emulator_machine.iommu, sqe->prp1, nranges * sizeof(*ranges));

	if (!ranges)
		return NVME_SC_DATA_XFER_ERROR;
	for (uint64_t i = 0; i < nranges && sqe->cdw11 & NVME_DSMGMT_AD; i++) {
		if (!is_on_the_medium(ssd, ranges[i].slba, ranges[i].nlb))
			return NVME_SC_LBA_RANGE;
		sum += ranges[i].nlb;
		if (ranges[i].nlb > (ssd->control->dmrsl ?: UINT64_MAX) ||
		    sum > (ssd->control->dmsl ?: UINT64_MAX))
			return STATUS_SPECIFIC(NVME_SC_CMD_SIZE_LIMIT_EXCEEDED);
		fallocate(ssd->image_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
			  (off_t)(ranges[i].slba << shift), (off_t)ranges[i].nlb << shift);
		ssd->control->deallocations++;
	}
	return NVME_SC_SUCCESS;
}

uint16_t emulator_run_io(struct emulator *ssd, struct emulator_command *command)
{
	const struct gnv_sqe *sqe = &command->sqe;
	uint16_t status = emulator_prepare_io(ssd, command);

	if (status)
		return status;
	if (sqe->opcode == nvme_cmd_flush) {
		ssd->control->flushes++; /* the page cache outlives any test's idea of a crash */
		return NVME_SC_SUCCESS;
	}
	if (sqe->opcode != nvme_cmd_read && ssd->control->write_protected)
		return NVME_SC_NS_WRITE_PROTECTED;
	if (sqe->opcode == nvme_cmd_dsm && ssd->control->deallocate)
		return deallocate(ssd, sqe);
	return is_transfer(sqe) ? transfer(ssd, command) : NVME_SC_INVALID_OPCODE;
}
