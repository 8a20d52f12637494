/* Learns what a controller and its namespace can do, and refuses what the driver can't use. */
#include <errno.h>
#include <nvme/types.h>
#include <string.h>

#include "common/util.h"
#include "driver/nvme/ctrl.h"

#define READY_UNIT_NS (500 * NS_PER_MS)
#define CAP_HAS_READY_TIMEOUTS (UINT64_C(1) << NVME_CAP_CRMS_SHIFT) /* the CRTO register */
#define FIRST_ANSWER_NS (3 * NS_PER_S) /* after VFIO's reset, when CAP can't yet say how long */
#define VERSION_1_2 0x10200U
#define BLOCK_SHIFT 12
#define MIN_LBA_SHIFT 9
#define MAX_COMMAND_LBAS 65536U
#define NS_WRITE_PROTECTED 1U

#define REFORMAT_HINT                                                                              \
	"with the SSD on the kernel's driver, `nvme format --lbaf=N --pi=0` picks another format " \
	"and erases everything"

int nvme_read_capabilities(struct ssd *ssd, struct diag *diag)
{
	struct nvme_bus *bus = ssd->bus;
	uint64_t cap, ready_units;
	uint32_t most_entries;

	ssd->ready_timeout_ns = FIRST_ANSWER_NS;
	if (nvme_ctrl_await_registers(ssd))
		return nvme_explain(ssd, -ENODEV, "start", diag);
	cap = bus->ops->read(bus, NVME_REG_CAP);
	cap |= (uint64_t)bus->ops->read(bus, NVME_REG_CAP + 4) << 32;
	if (NVME_CAP_MPSMIN(cap))
		return diag_set(
			diag, -ENOTSUP,
			"%s: its smallest memory page is %u KiB, and the driver needs 4 KiB; "
			"use it as a kernel block device",
			ssd->name, 4U << NVME_CAP_MPSMIN(cap));
	if (!(NVME_CAP_CSS(cap) & NVME_CAP_CSS_NVM))
		return diag_set(diag, -ENOTSUP, "%s: it lacks the NVM command set", ssd->name);
	ssd->doorbell_stride_bytes = 4U << NVME_CAP_DSTRD(cap);
	most_entries = MIN((uint32_t)NVME_CAP_MQES(cap) + 1, UINT32_C(1) << 16);
	if (most_entries < 2 || nvme_doorbell_off(ssd, NVME_OWN_QID + 1) > bus->bar_bytes)
		return diag_set(diag, -ENOTSUP,
				"%s: its capabilities (0x%016llx) leave no room for an I/O queue",
				ssd->name, (unsigned long long)cap);
	ssd->id.facts.max_depth = UINT32_C(1) << (31 - __builtin_clz(most_entries));
	ready_units = NVME_CAP_TO(cap);
	if (cap & CAP_HAS_READY_TIMEOUTS)
		ready_units = MAX(ready_units, bus->ops->read(bus, NVME_REG_CRTO) & 0xffff);
	ssd->ready_timeout_ns = (ready_units + 1) * READY_UNIT_NS;
	return 0;
}

static int fetch(struct ssd *ssd, uint32_t cns, uint32_t nsid, const void **data)
{
	struct gnv_sqe sqe = { .opcode = nvme_admin_identify, .nsid = nsid, .cdw10 = cns };

	return nvme_admin_fetch(ssd, &sqe, GNV_PAGE_BYTES, data);
}

static void take_controller(struct nvme_identity *id, const struct nvme_id_ctrl *ctrl)
{
	memcpy(id->name.serial, ctrl->sn, sizeof(id->name.serial));
	memcpy(id->name.model, ctrl->mn, sizeof(id->name.model));
	/* MDTS counts in the smallest memory page, which is one block. 0 means no limit. */
	id->facts.max_blocks =
		ctrl->mdts && ctrl->mdts < 32 ? UINT32_C(1) << ctrl->mdts : UINT32_MAX;
	id->facts.crdt[0] = ctrl->crdt1;
	id->facts.crdt[1] = ctrl->crdt2;
	id->facts.crdt[2] = ctrl->crdt3;
	id->has_write_cache = ctrl->vwc & NVME_CTRL_VWC_PRESENT;
	id->has_deallocate = ctrl->oncs & NVME_CTRL_ONCS_DSM;
}

static int take_namespace(const struct ssd *ssd, struct nvme_identity *id,
			  const struct nvme_id_ns *ns, struct diag *diag)
{
	uint32_t high = ns->nlbaf >= 16 ? (ns->flbas & NVME_NS_FLBAS_HIGHER_MASK) >> 1 : 0;
	const struct nvme_lbaf *format = &ns->lbaf[high | (ns->flbas & NVME_NS_FLBAS_LOWER_MASK)];

	if (ns->dps & NVME_NS_DPS_PI_MASK)
		return diag_set(diag, -ENOTSUP,
				"%s: its namespace has protection information, which is not "
				"supported; " REFORMAT_HINT,
				ssd->name);
	if (format->ms)
		return diag_set(
			diag, -ENOTSUP,
			"%s: its namespace has %u bytes of metadata in each sector, which is "
			"not supported; " REFORMAT_HINT,
			ssd->name, format->ms);
	if (format->ds < MIN_LBA_SHIFT || format->ds > BLOCK_SHIFT)
		return diag_set(
			diag, -ENOTSUP,
			"%s: its sectors are 2^%u bytes, and must be 512 to 4096; " REFORMAT_HINT,
			ssd->name, format->ds);
	if (ns->nsze > (uint64_t)INT64_MAX >> format->ds || ns->nsze << format->ds < BLOCK_BYTES)
		return diag_set(diag, -ENOTSUP, "%s: its namespace claims to have %llu sectors",
				ssd->name, (unsigned long long)ns->nsze);
	id->facts.lba_shift = format->ds;
	id->facts.max_blocks =
		MIN(id->facts.max_blocks, MAX_COMMAND_LBAS >> (BLOCK_SHIFT - format->ds));
	id->size_bytes = round_down(ns->nsze << format->ds, BLOCK_BYTES);
	id->write_protected = ns->nsattr & NS_WRITE_PROTECTED;
	id->is_shared = ns->nmic & NVME_NS_NMIC_SHARED;
	id->name.nsid = id->facts.nsid;
	memcpy(id->name.nguid, ns->nguid, sizeof(id->name.nguid));
	memcpy(id->name.eui64, ns->eui64, sizeof(id->name.eui64));
	return 0;
}

/* A command has one range here, so the limit on a range (DMRSL) and that on their sum (DMSL) both
 * apply. An SSD that refuses the question has neither. */
static int read_discard_limit(struct ssd *ssd, struct nvme_identity *id)
{
	const struct nvme_id_ctrl_nvm *limits;
	const void *data;
	int result;

	id->max_discard_lbas = UINT32_MAX;
	/* An older one would look at only the low bits of CNS, and answer another question. */
	if (!id->has_deallocate || ssd->bus->ops->read(ssd->bus, NVME_REG_VS) < VERSION_1_2)
		return 0;
	result = fetch(ssd, NVME_IDENTIFY_CNS_CSI_CTRL, 0, &data);
	if (result)
		return MIN(result, 0);
	limits = data;
	id->max_discard_lbas = MIN(limits->dmrsl ?: UINT32_MAX, limits->dmsl ?: UINT32_MAX);
	return 0;
}

int nvme_identify(struct ssd *ssd, struct nvme_identity *id, struct diag *diag)
{
	const void *data;
	int result = fetch(ssd, NVME_IDENTIFY_CNS_CTRL, 0, &data);

	if (result)
		return nvme_explain(ssd, result, "identify itself", diag);
	take_controller(id, data);

	/* An SSD that refuses this only goes without delays. */
	result = id->facts.crdt[0] ? nvme_admin_enable_retry_delays(ssd) : 0;
	if (result < 0)
		return nvme_explain(ssd, result, "set a feature", diag);
	result = read_discard_limit(ssd, id);
	if (result)
		return nvme_explain(ssd, result, "give its limits", diag);

	result = fetch(ssd, NVME_IDENTIFY_CNS_NS_ACTIVE_LIST, 0, &data);
	if (result < 0)
		return nvme_explain(ssd, result, "list its namespaces", diag);
	/* NVMe 1.0 has no such list. */
	id->facts.nsid = result ? 1 : ((const struct nvme_ns_list *)data)->ns[0];
	if (!id->facts.nsid)
		return diag_set(
			diag, -ENXIO,
			"%s: it has no namespace; with the SSD on the kernel's driver, make "
			"one with `nvme create-ns` and `nvme attach-ns`",
			ssd->name);

	result = fetch(ssd, NVME_IDENTIFY_CNS_NS, id->facts.nsid, &data);
	if (result)
		return nvme_explain(ssd, result, "describe its namespace", diag);
	return take_namespace(ssd, id, data, diag);
}
