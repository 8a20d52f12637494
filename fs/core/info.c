/* What a volume and its devices say about themselves, and changing the label. */
#include <string.h>

#include "fs/core/open.h"
#include "fs/core/volume/owner.h"

static void measure(struct fs *fs, struct fs_info *out)
{
	struct statvfs st;

	fs_statfs(fs, &st);
	out->size_bytes = st.f_blocks * BLOCK_BYTES;
	out->used_bytes = (st.f_blocks - st.f_bfree) * BLOCK_BYTES;
}

void fs_get_info(struct fs *fs, struct fs_info *out)
{
	fs_lock(fs);
	label_describe(&fs->vol.label, out);
	fs_unlock(fs);
	measure(fs, out);
}

struct block_dev *fs_get_device(struct fs *fs, unsigned index, struct fs_device_info *out)
{
	const struct volume *vol = &fs->vol;

	if (index >= vol->ndevs)
		return NULL;
	fs_get_info(fs, &out->volume);
	fs_lock(fs);
	out->version = vol->label.version;
	out->member = index < vol->label.nmembers ? index + 1 : 0;
	out->has_tail = vol->tails[index];
	fs_unlock(fs);
	return vol->devs[index];
}

struct fs_traffic fs_get_traffic(struct fs *fs)
{
	const struct fs_traffic *traffic = &fs->vol.traffic;

	return (struct fs_traffic){
		.requests = __atomic_load_n(&traffic->requests, __ATOMIC_RELAXED),
		.read_bytes = __atomic_load_n(&traffic->read_bytes, __ATOMIC_RELAXED),
		.written_bytes = __atomic_load_n(&traffic->written_bytes, __ATOMIC_RELAXED),
		.errors = __atomic_load_n(&traffic->errors, __ATOMIC_RELAXED),
	};
}

/* The commit record has all that statfs needs, so the other devices may be absent. */
static void measure_from_record(struct block_dev *dev, const struct disk_label *label,
				struct fs_info *out)
{
	struct fs *fs = fs_alloc(&(struct fs_options){ .read_only = true });

	if (!fs)
		return;
	fs->vol.label = *label;
	fs->vol.devs[volume_primary_index(&fs->vol)] = dev;
	if (!record_load(&fs->vol, NULL) && !fs_init_parts(fs))
		measure(fs, out);
	fs_free(fs);
}

int fs_identify(struct block_dev *dev, struct fs_device_info *out, struct diag *diag)
{
	struct disk_label label;
	int ngood = label_read(dev, &label, diag);

	if (ngood < 0)
		return ngood;
	label_describe(&label, &out->volume);
	out->version = label.version;
	out->member = label.index + 1;
	out->has_tail = label_tail(dev, &label);
	owner_identify(dev, out);
	if (label.index == (label.meta_blocks ? LABEL_META_INDEX : 0))
		measure_from_record(dev, &label, &out->volume);
	return 0;
}

static int rename_volume(struct volume *vol, const char *label, struct diag *diag)
{
	int err = header_rename(vol, label);

	return err ? diag_set(diag, err,
			      "%s: cannot write the label to all its volume's devices: %s",
			      volume_primary(vol)->name, strerror(-err))
		   : 0;
}

int fs_set_label(struct fs *fs, const char *label, struct diag *diag)
{
	int err;

	fs_lock(fs);
	err = label_check_name(label, diag) ?: fs_hold_headers(fs, diag);
	err = err ?: rename_volume(&fs->vol, label, diag);
	fs_unlock(fs);
	return err;
}

int fs_relabel(struct block_dev *const *devs, size_t ndevs, const char *label, struct diag *diag)
{
	struct volume vol = { 0 };
	int err =
		label_check_name(label, diag)
			?: owner_open(&vol, devs, ndevs, true, &(struct owner_options){ 0 }, diag);

	if (!err && vol.headless)
		err = label_explain_headless(vol.headless, diag);
	err = err ?: owner_claim(vol.owner, diag) ?: rename_volume(&vol, label, diag);
	owner_release(vol.owner);
	owner_free(vol.owner);
	return err;
}
