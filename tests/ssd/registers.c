/* The emulated SSD's registers: the first page of its BAR. */
#include <string.h>

#include "common/util.h"
#include "tests/ssd/emulator.h"

#define VERSION_1_4 0x10400U
#define SETTLE_NS (100 * NS_PER_US) /* a CC.EN that comes sooner after a disable is missed */
#define CSTS_READY (1U << NVME_CSTS_RDY_SHIFT)
#define CSTS_FATAL (1U << NVME_CSTS_CFS_SHIFT)

static uint32_t *reg32(struct emulator *ssd, uint32_t reg)
{
	return (uint32_t *)(ssd->bus.bar + reg);
}

static uint64_t reg64(struct emulator *ssd, uint32_t reg)
{
	return *reg32(ssd, reg) | (uint64_t)*reg32(ssd, reg + 4) << 32;
}

static void disable(struct emulator *ssd)
{
	for (uint32_t id = 0; id <= ssd->nqueues; id++) {
		emulator_remove_sq(ssd, (uint16_t)id);
		ssd->cqs[id].ring.depth = 0;
	}
	*reg32(ssd, NVME_REG_CSTS) = 0;
	ssd->control->fatal = ssd->control->acre = 0;
}

void emulator_power_on(struct emulator *ssd)
{
	const struct ssd_control *control = ssd->control;
	/* CAP.TO is 0, the least, so that a test waits half a second for a dead controller. */
	uint64_t cap = (control->depth_limit - 1) | control->cqr << NVME_CAP_CQR_SHIFT |
		       control->dstrd << NVME_CAP_DSTRD_SHIFT |
		       (uint64_t)NVME_CAP_CSS_NVM << NVME_CAP_CSS_SHIFT |
		       control->mpsmin << NVME_CAP_MPSMIN_SHIFT |
		       control->mpsmin << NVME_CAP_MPSMAX_SHIFT;

	disable(ssd);
	memset(ssd->bus.bar, 0, NVME_DOORBELLS_OFF_BYTES);
	memcpy(reg32(ssd, NVME_REG_CAP), &cap, sizeof(cap));
	*reg32(ssd, NVME_REG_VS) = VERSION_1_4;
}

static void enable(struct emulator *ssd, uint32_t config)
{
	uint32_t sizes = *reg32(ssd, NVME_REG_AQA);
	uint32_t sq_depth = (sizes & 0xfff) + 1, cq_depth = (sizes >> 16 & 0xfff) + 1;
	uint64_t sq_iova = reg64(ssd, NVME_REG_ASQ), cq_iova = reg64(ssd, NVME_REG_ACQ);

	ssd->control->enables++;
	if (ssd->control->never_ready || now_ns() - ssd->disabled_ns < SETTLE_NS)
		return;
	if (sq_depth < 2 || cq_depth < 2 || (sq_iova | cq_iova) % GNV_PAGE_BYTES ||
	    NVME_CC_MPS(config) != ssd->control->mpsmin || NVME_CC_IOSQES(config) != 6 ||
	    NVME_CC_IOCQES(config) != 4) {
		ssd->control->invalid_commands++;
		ssd->control->fatal = 1;
		return;
	}
	emulator_add_cq(ssd, 0, cq_iova, cq_depth, true);
	emulator_add_sq(ssd, 0, sq_iova, sq_depth, 0);
	*reg32(ssd, NVME_REG_CSTS) = CSTS_READY;
}

static void configure(struct emulator *ssd, uint32_t config)
{
	uint32_t old = *reg32(ssd, NVME_REG_CC);

	if (!NVME_CC_EN(config) && ssd->control->ignore_disable)
		return;
	*reg32(ssd, NVME_REG_CC) = config;
	if (NVME_CC_EN(old) != NVME_CC_EN(config))
		ssd->control->absent_reads = ssd->control->absent_after_cc;
	if (NVME_CC_EN(old) && !NVME_CC_EN(config)) {
		disable(ssd);
		ssd->disabled_ns = now_ns();
		ssd->rests_until_ns = now_ns() + ssd->control->rest_after_disable_ms * NS_PER_MS;
	}
	if (!NVME_CC_EN(old) && NVME_CC_EN(config))
		enable(ssd, config);
	if (!NVME_CC_SHN(old) && NVME_CC_SHN(config)) {
		ssd->control->shutdowns++;
		*reg32(ssd, NVME_REG_CSTS) |= NVME_CSTS_SHST_CMPLT << NVME_CSTS_SHST_SHIFT;
	}
}

static uint32_t peek(struct emulator *ssd, uint32_t reg)
{
	if (ssd->control->pulled)
		return UINT32_MAX;
	return *reg32(ssd, reg) | (reg == NVME_REG_CSTS && ssd->control->fatal ? CSTS_FATAL : 0);
}

uint32_t emulator_read(struct emulator *ssd, uint32_t reg)
{
	ssd->control->invalid_commands += now_ns() < ssd->rests_until_ns;
	return emulator_count_down(&ssd->control->absent_reads) ? UINT32_MAX : peek(ssd, reg);
}

void emulator_write(struct emulator *ssd, uint32_t reg, uint32_t value)
{
	if (ssd->control->pulled || ssd->control->absent_reads)
		return;
	if (reg == NVME_REG_CC)
		configure(ssd, value);
	else if (reg >= NVME_REG_AQA && reg <= NVME_REG_ACQ + 4)
		*reg32(ssd, reg) = value;
}

bool emulator_is_running(struct emulator *ssd)
{
	return ssd->control->bus_master && peek(ssd, NVME_REG_CSTS) == CSTS_READY;
}
