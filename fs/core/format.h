/* The on-disk format, version 2. docs/internals/format.md says how its structures fit together.
 * Reserved bytes are written as zeros, and ignored. */
#ifndef FS_CORE_FORMAT_H
#define FS_CORE_FORMAT_H

#include <stdint.h>

#include "driver/block/block.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
	       "the format is little-endian, and its structs are used in place");

#define DISK_STRUCT __attribute__((packed))
#define DISK_SIZE(name, bytes) _Static_assert(sizeof(struct name) == (bytes), #name)

#define FORMAT_VERSION 2
#define OLDEST_VERSION 1 /* which is version 2 with zeros in all that has been added */

/* ---- The header of each device, which is outside the volume's address space ---- */

#define HEADER_BLOCKS 256U
#define HEADER_COPIES 2U
#define HEADER_COPY_BLOCKS 128U /* a label, and at RECORD_BLOCKS and twice that, the records */
#define RECORD_BLOCKS 16U
#define CLAIM_BLOCK 1U /* this and the next are in the first copy alone */
#define OWNER_BLOCK 2U
#define STAMP_BLOCK 3U

/* A third copy, the tail, is at the device's end. */
#define TAIL_COPY HEADER_COPIES
#define TAIL_BLOCKS 64U

#define SECTOR_BYTES 512U /* a power cut may tear a write at any multiple of it */

#define LABEL_MAGIC "GPUNVME\0"
#define LABEL_META_INDEX UINT32_MAX

/* Bits that have a meaning. The *_SUPPORTED masks say which of them this code implements. */
#define INCOMPAT_ENCRYPTION (UINT64_C(1) << 0)
#define INCOMPAT_LOG (UINT64_C(1) << 1)
#define INCOMPAT_SUPPORTED INCOMPAT_ENCRYPTION
#define RO_COMPAT_SUPPORTED UINT64_C(0)

/* How each structure of the header starts. */
struct disk_seal {
	char magic[8];
	uint32_t crc; /* of all that follows it, to the end of the last block or sector */
} DISK_STRUCT;

#define VOLUME_KEY_BYTES 32
#define KDF_ARGON2ID 1

/* The volume's key under XChaCha20-Poly1305, which also authenticates what precedes the nonce. */
struct disk_key_wrap {
	uint32_t cipher; /* an enum fs_cipher */
	uint32_t kdf;
	uint32_t passes;     /* 1 to 32 */
	uint32_t memory_kib; /* 8 to 4,194,304 */
	uint8_t salt[16];
	uint8_t nonce[24];
	uint8_t key[VOLUME_KEY_BYTES];
	uint8_t tag[16];
} DISK_STRUCT;
DISK_SIZE(disk_key_wrap, 104);

#define LABEL_TAIL_PENDING 1U /* the tail is being written or erased, and is not to be used */

struct disk_label {
	struct disk_seal seal;
	uint32_t version;
	uint64_t compat;
	uint64_t ro_compat;
	uint64_t incompat;
	uint64_t sequence; /* of two valid copies, the higher wins */
	uint8_t uuid[16];
	uint32_t index;         /* from 0, or LABEL_META_INDEX */
	uint32_t nmembers;      /* 1 to 64 */
	uint32_t stripe_blocks; /* a power of two */
	uint32_t flags;
	uint64_t meta_blocks; /* 0 without a metadata device */
	char name[64];        /* ends in NUL, as do the owner's host and program */
	/* With INCOMPAT_ENCRYPTION, on the device with the records. */
	struct disk_key_wrap key_wrap;
	uint64_t tail_block; /* 0 if the device has no tail */
	uint8_t reserved1[3832];
} DISK_STRUCT;
DISK_SIZE(disk_label, BLOCK_BYTES);

#define OWNER_MAGIC "GNVOWNER"
#define MAX_BEAT_MS 60000U

/* How others can tell that the owner lives. */
enum owner_presence {
	OWNER_RELEASED = 0,
	OWNER_ALONE = 1,   /* while it does, nobody else can reach the devices */
	OWNER_LOCKING = 2, /* it holds the locks of image files on a local file system */
	OWNER_BEATING = 3, /* it rewrites its record every beat_ms */
};

/* Up to INODE_LEAD numbers past the commit record's next one may have been given out. */
#define OWNER_INODES_OUT 1U
#define INODE_LEAD (UINT64_C(1) << 20)

/* Who writes to the volume. It is one sector, so no power cut tears it. */
struct disk_owner {
	struct disk_seal seal;
	uint32_t presence;
	uint8_t uuid[16];
	uint64_t epoch;   /* one more than that of the owner before */
	uint64_t nonce;   /* random */
	uint64_t nbeats;  /* writes of this record */
	int64_t time_sec; /* of this write, by the owner's clock */
	uint32_t beat_ms;
	uint32_t flags;
	uint64_t pid;
	uint64_t pid_namespace;      /* its inode number */
	uint64_t lock_dev, lock_ino; /* what it has locked */
	uint64_t image_ino;          /* the file with the bytes, behind a loop device too; or 0 */
	uint8_t boot[16];            /* a hash of the boot ID */
	uint8_t machine[16];         /* one of the machine ID with the host name */
	char host[72];
	char program[16];
	uint64_t claimed_dev; /* the block device that it holds with O_EXCL, or 0 */
	uint8_t reserved[272];
} DISK_STRUCT;
DISK_SIZE(disk_owner, SECTOR_BYTES);

#define STAMP_MAGIC "GNVSTAMP"

/* The last commit that changed what the members hold. Zeros stand for none. */
struct disk_mark {
	uint64_t generation;
	uint64_t tag; /* random, so that clones differ */
} DISK_STRUCT;

/* On each device but the one with the records. */
struct disk_stamp {
	struct disk_seal seal;
	uint32_t reserved0;
	struct disk_mark mark;
	uint64_t other_tag; /* the mark before, until that commit is durable; then mark.tag */
	uint8_t reserved1[472];
} DISK_STRUCT;
DISK_SIZE(disk_stamp, SECTOR_BYTES);

/* ---- Groups, and the table that each one has ---- */

#define GROUP_BLOCKS (UINT64_C(1) << 18)
#define MAX_GROUPS (UINT64_C(1) << 20)
#define MAX_VOLUME_BLOCKS (MAX_GROUPS * GROUP_BLOCKS)

#define BITMAP_BLOCKS 8U
#define BITMAP_BYTES (BITMAP_BLOCKS * BLOCK_BYTES)
#define GROUPS_PER_SUMMARY 256U
#define CSUMS_PER_PAGE 1024U

#define TABLE_BITMAPS 0U    /* two slots */
#define TABLE_SUMMARIES 16U /* two slots, used by every GROUPS_PER_SUMMARY-th group */
#define TABLE_CSUMS 18U
#define TABLE_BLOCKS 274U

/* Where a bitmap or a summary page is. */
struct disk_slot {
	uint32_t crc;
	uint32_t slot; /* 1 or 2; 0 if it was never written, and is all zeros */
} DISK_STRUCT;

struct disk_group {
	struct disk_slot bitmap;
	uint32_t nused;        /* set bits */
	uint32_t longest_free; /* the longest run of clear bits; 0 too if it was never written */
} DISK_STRUCT;
DISK_SIZE(disk_group, BLOCK_BYTES / GROUPS_PER_SUMMARY);

/* Adjacent tables, for the groups that follow those of the area before. */
struct disk_area {
	uint64_t block;
	uint64_t ngroups;
} DISK_STRUCT;

/* ---- The tree ---- */

#define NODE_BLOCKS 4U
#define NODE_BYTES (NODE_BLOCKS * BLOCK_BYTES)
#define NODE_MAGIC 0x45444f4eU /* "NODE" */
#define MAX_HEIGHT 8U
#define MAX_VALUE_BYTES 4096U

/* A node's blocks are adjacent if free space allows, so any four free blocks can hold one. */
struct disk_child {
	uint64_t blocks[NODE_BLOCKS];
	uint64_t generation;
	uint32_t crc; /* of the whole node */
} DISK_STRUCT;
DISK_SIZE(disk_child, 44);

/* Its value ends where that of the item before starts, or at the end of the node. */
struct disk_item {
	uint64_t ino;
	uint64_t offset;
	uint16_t type;
	uint16_t value_start;
} DISK_STRUCT;
DISK_SIZE(disk_item, 20);

/* Above level 0, each value is a disk_child, and the first key is all zeros. */
struct disk_node {
	uint32_t magic;
	uint16_t level; /* leaves are 0 */
	uint16_t nitems;
	uint64_t generation; /* no newer than its parent's */
	uint64_t block;      /* its first */
	uint64_t reserved;
	struct disk_item items[];
} DISK_STRUCT;
DISK_SIZE(disk_node, 32);

enum item_type {
	ITEM_INODE = 1,      /* offset 0 */
	ITEM_DIRENT = 2,     /* offset: the name's hash */
	ITEM_EXTENT = 3,     /* offset: its last file block */
	ITEM_SYMLINK = 4,    /* offset 0; the value is the target */
	ITEM_XATTR = 5,      /* offset: the name's hash */
	ITEM_XATTR_DATA = 6, /* offset: XATTR_CHUNKS times that hash, plus the chunk's index */
	ITEM_ORPHAN = 7,     /* inode 0; offset: the orphan's number; no value */
};

#define MAX_COUNTER (UINT64_C(1) << 62) /* inode numbers and generations stay below it */
#define MAX_FILE_BLOCKS (UINT64_C(1) << 51)

#define NAME_SLOTS 256U /* names that may share a hash */
#define DIRENT_HASH_BITS 63
#define XATTR_HASH_BITS 59
#define XATTR_CHUNKS 16U

struct disk_time {
	int64_t sec;
	uint32_t nsec;
} DISK_STRUCT;

#define INODE_TRUNCATING 1U /* extents past the size are still to be removed */

struct disk_inode {
	uint64_t generation; /* of its last change */
	uint64_t size_bytes; /* 0 for a directory */
	uint64_t nblocks;    /* in its extents */
	/* The key of the last name that it was given, which for a directory is always right. */
	uint64_t parent;
	uint64_t parent_offset;
	struct disk_time atime, mtime, ctime;
	uint32_t mode;
	uint32_t uid;
	uint32_t gid;
	uint32_t nlink;
	uint32_t rdev; /* as makedev() encodes it */
	uint32_t flags;
	uint32_t xattr_list_bytes; /* of their names, with a NUL each */
} DISK_STRUCT;
DISK_SIZE(disk_inode, 104);

struct disk_dirent {
	uint64_t ino;
	uint8_t kind; /* mode >> 12 */
	char name[];
} DISK_STRUCT;
DISK_SIZE(disk_dirent, 9);

#define EXTENT_UNWRITTEN 1U

struct disk_extent {
	uint64_t block;
	uint32_t nblocks;
	uint32_t flags;
} DISK_STRUCT;
DISK_SIZE(disk_extent, 16);

struct disk_xattr {
	uint32_t value_bytes;
	char name[];
} DISK_STRUCT;
DISK_SIZE(disk_xattr, 4);

/* ---- The commit record, on the metadata device or else on the first member ---- */

#define RECORD_MAGIC "GNVCOMIT"
#define MAX_AREAS 96U
#define RECORD_CLEAR_BYTES 16U           /* at its start, that are never encrypted */
#define RECORD_TWEAK (UINT64_C(1) << 63) /* plus the block's place in the header's first half */

struct disk_record {
	struct disk_seal seal;
	uint32_t nsummaries;
	uint8_t uuid[16];
	uint64_t generation;    /* from 1; its low bit is the record's slot */
	uint64_t member_blocks; /* of each, past its header */
	uint64_t next_ino;
	uint64_t ninodes;
	uint64_t nused_meta; /* blocks on the metadata device */
	uint64_t nused_data; /* blocks on the members */
	uint8_t hash_seed[16];
	struct disk_child root;
	uint32_t root_level;
	uint32_t nareas;
	uint32_t reserved0;
	struct disk_mark mark;
	uint64_t meta_spare_blocks; /* of the label's meta_blocks, the last, which are not used */
	uint8_t reserved1[336];
	struct disk_area areas[MAX_AREAS];
	struct disk_slot summaries[];
} DISK_STRUCT;
DISK_SIZE(disk_record, 2048);

/* Where the record of `generation` starts, in one of the first two copies of the header. */
static inline uint64_t record_block(uint64_t generation, uint64_t copy)
{
	return copy * HEADER_COPY_BLOCKS + (1 + generation % 2) * RECORD_BLOCKS;
}

/* The checksum table holds a block's CRC32C, XORed with this. */
static inline uint32_t csum_mix(uint64_t ino, uint64_t file_block)
{
	uint64_t x = ino * 0x9e3779b97f4a7c15 + file_block + 1;

	x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
	x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
	return (uint32_t)(x >> 32);
}

#endif
