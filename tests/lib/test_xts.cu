/* The device's AES-XTS, against the vectors of IEEE 1619-2007 and against OpenSSL. */
#include <openssl/evp.h>

#include "tests/lib/common.cuh"

extern "C" {
#include "common/crypto/cipher.h"
#include "common/crypto/crc32c.h"
#include "gpu/cuda/xts_key.h"
}

const char unit_name[] = "xts";

constexpr size_t NRANDOM_BLOCKS = 10000, BLOCKS_PER_KEY = 100;

static Bytes from_hex(const std::string &hex)
{
	Bytes bytes;

	for (size_t i = 0; i < hex.size(); i += 2)
		bytes.push_back(std::stoi(hex.substr(i, 2), nullptr, 16));
	return bytes;
}

/* By the usual interface, which common/crypto/cipher.c does not use. */
static Bytes by_openssl(const cipher_key &key, uint64_t first, const Bytes &plain)
{
	const size_t unit = std::min(plain.size(), BLOCK);
	EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
	Bytes out(plain.size());
	bool ok = EVP_EncryptInit(context,
				  key.len_bytes == 32 ? EVP_aes_128_xts() : EVP_aes_256_xts(),
				  key.bytes, nullptr);

	for (size_t at = 0; at < plain.size() && ok; at += unit) {
		uint64_t tweak[2] = { first++, 0 };
		int len_bytes;

		ok = EVP_EncryptInit_ex(context, nullptr, nullptr, nullptr, (uint8_t *)tweak) &&
		     EVP_EncryptUpdate(context, &out[at], &len_bytes, &plain[at], (int)unit);
	}
	EVP_CIPHER_CTX_free(context);
	ck_assert(ok);
	return out;
}

/* With 32 threads they share the job. */
__global__ void run_job(gnv_cipher_job job, const gnv_xts_key *key, gnv_cipher_mode mode, bool *ok)
{
	job.key = &key;
	*ok = gnv_cipher_pass(blockDim.x == 32, mode, &job);
}

/* All in managed memory. */
struct Bench {
	static constexpr size_t ROOM = (BLOCKS_PER_KEY + 1) * BLOCK;

	struct Memory {
		gnv_xts_key key; /* first, so it is aligned */
		uint32_t table[XTS_TABLE_WORDS];
		uint32_t crcs[BLOCKS_PER_KEY];
		bool ok;
		alignas(16) uint8_t buf[ROOM], blocks[ROOM];
	} *m = nullptr;

	Bench()
	{
		CUDA_OK(cudaMallocManaged(&m, sizeof(*m)));
		xts_fill_table(m->table);
	}

	~Bench()
	{
		cudaFree(m);
	}

	bool run(bool wide, gnv_cipher_mode mode, gnv_cipher_job job)
	{
		run_job<<<1, wide ? 32 : 1>>>(job, &m->key, mode, &m->ok);
		CUDA_OK(cudaDeviceSynchronize());
		return m->ok;
	}
};

static cipher_key random_key(uint32_t len_bytes, uint64_t *rng)
{
	cipher_key key = { {}, len_bytes };

	unit_pattern(key.bytes, len_bytes, 0, unit_random(rng));
	return key;
}

/* A data unit is the start of a block, since each 16 bytes stand alone. The long vectors are given
 * by their first bytes, and OpenSSL vouches for the rest. */
START_TEST(it_matches_the_standards_vectors)
{
	static const std::string e = "27182818284590452353602874713526",
				 pi = "31415926535897932384626433832795",
				 long_key = e + "62497757247093699959574966967627" + pi +
					    "02884197169399375105820974944592";
	static const struct {
		std::string key;
		uint64_t number;
		int fill; /* of 32 bytes; or -1 for two runs of 0 to 255 */
		const char *start;
	} vectors[] = {
		{ std::string(64, '0'), 0, 0,
		  "917cf69ebd68b2ec9b9fe9a3eadda692cd43d2f59598ed858c02c2652fbf922e" },
		{ std::string(32, '1') + std::string(32, '2'), 0x3333333333, 0x44,
		  "c454185e6a16936e39334038acef838bfb186fff7480adc4289382ecd6d394f0" },
		{ "fffefdfcfbfaf9f8f7f6f5f4f3f2f1f0" + std::string(32, '2'), 0x3333333333, 0x44,
		  "af85336b597afc1a900b2eb21ec949d292df4c047e0b21532186a5971a227a89" },
		{ e + pi, 0, -1,
		  "27a7479befa1d476489f308cd4cfa6e2a96e4bbe3208ff25287dd3819616e89c" },
		{ long_key, 0xff, -1,
		  "1c3b3a102f770386e4836c99e370cf9bea00803f5e482357a4ae12d414a3e63b" },
		{ long_key, 0xffff, -1, "77a31251618a15e6b92d1d66dffe7b50" },
		{ long_key, 0xffffff, -1, "e387aaa58ba483afa7e8eb469778317e" },
		{ long_key, 0xffffffff, -1, "bf53d2dade78e822a4d949a9bc6766b0" },
		{ long_key, 0xffffffffff, -1, "64497e5a831e4a932c09be3e5393376d" },
	};
	Bench bench;

	for (const auto &vector : vectors) {
		Bytes bytes = from_hex(vector.key), start = from_hex(vector.start);
		Bytes plain(vector.fill < 0 ? 512 : 32, vector.fill);
		cipher_key key = { {}, (uint32_t)bytes.size() };
		gnv_cipher_job job = { nullptr, bench.m->buf,          bench.m->blocks,
				       nullptr, vector.number * BLOCK, BLOCK };

		for (size_t i = 0; vector.fill < 0 && i < plain.size(); i++)
			plain[i] = (uint8_t)i;
		std::copy(bytes.begin(), bytes.end(), key.bytes);
		xts_expand(&key, bench.m->table, &bench.m->key);
		std::copy(plain.begin(), plain.end(), job.buf);
		bench.run(_i, GNV_CIPHER_ENCRYPT, job);
		ck_assert_mem_eq(job.blocks, start.data(), start.size());
		if (vector.fill < 0)
			ck_assert(!memcmp(job.blocks, by_openssl(key, vector.number, plain).data(),
					  512));
		memset(job.buf, GUARD, BLOCK);
		bench.run(_i, GNV_CIPHER_DECRYPT, job);
		ck_assert(!memcmp(job.buf, plain.data(), plain.size()));
	}
}
END_TEST

static void expect_the_cpus_cipher_to_agree(const cipher_key &key, uint64_t first,
					    const Bytes &plain, const Bytes &sealed,
					    const uint32_t *crcs)
{
	cipher *cpu = cipher_start(&key, CIPHER_ENCRYPT);
	Bytes out(plain.size());

	ck_assert(!cipher_run(cpu, first, out.data(), plain.data(), BLOCKS_PER_KEY) &&
		  out == sealed);
	cipher_set_key(cpu, &key, CIPHER_DECRYPT);
	ck_assert(cipher_open(cpu, first, out.data(), out.data(), BLOCKS_PER_KEY, crcs) ==
			  BLOCKS_PER_KEY &&
		  out == plain);
	cipher_put(cpu);
}

/* For each length of key: by a thread and by a warp, from any alignment, and back in place. */
START_TEST(it_matches_openssl_on_random_blocks)
{
	uint64_t rng = _i;
	Bench bench;

	ck_assert_int_eq(cipher_init(nullptr), 0);
	for (size_t round = 0; round < NRANDOM_BLOCKS / BLOCKS_PER_KEY; round++) {
		cipher_key key = random_key(32 << _i, &rng);
		uint64_t first = unit_random(&rng) >> (13 + round % 50);
		Bytes plain(BLOCKS_PER_KEY * BLOCK), sealed;
		gnv_cipher_job job = { nullptr,         bench.m->buf + round % 17,
				       bench.m->blocks, bench.m->crcs,
				       first * BLOCK,   BLOCKS_PER_KEY * BLOCK };

		unit_pattern(plain.data(), plain.size(), 0, unit_random(&rng));
		sealed = by_openssl(key, first, plain);
		xts_expand(&key, bench.m->table, &bench.m->key);
		std::copy(plain.begin(), plain.end(), job.buf);
		bench.run(round % 2, GNV_CIPHER_ENCRYPT, job);
		ck_assert(!memcmp(job.blocks, sealed.data(), sealed.size()));
		ck_assert(!memcmp(job.buf, plain.data(), plain.size()));
		expect_the_cpus_cipher_to_agree(key, first, plain, sealed, job.crcs);
		job.buf = job.blocks;
		ck_assert(bench.run(round / 2 % 2, GNV_CIPHER_CHECK, job));
		ck_assert(!memcmp(job.buf, plain.data(), plain.size()));
	}
}
END_TEST

START_TEST(any_range_is_decrypted_alone_and_any_flipped_bit_is_caught)
{
	const uint64_t first = 77, nblocks = 3;
	uint64_t rng = 2;
	cipher_key key = random_key(64, &rng);
	Bytes plain(nblocks * BLOCK), sealed;
	Bench bench;

	unit_pattern(plain.data(), plain.size(), 0, 1);
	sealed = by_openssl(key, first, plain);
	xts_expand(&key, bench.m->table, &bench.m->key);
	for (uint64_t i = 0; i < nblocks; i++)
		bench.m->crcs[i] = crc32c(&sealed[i * BLOCK], BLOCK);
	for (size_t round = 0; round < 300; round++) {
		size_t skip = unit_random(&rng) % BLOCK, lead = 16 + unit_random(&rng) % 16;
		uint32_t len_bytes = 1 + unit_random(&rng) % (round % 5 ? 2 * BLOCK : 20);
		size_t bit = unit_random(&rng) % (round_up(skip + len_bytes, BLOCK) * 8);
		gnv_cipher_job job = { nullptr,
				       bench.m->buf + lead,
				       bench.m->blocks + round % 4 * 4,
				       round % 3 ? bench.m->crcs : nullptr,
				       first * BLOCK + skip,
				       len_bytes };
		Bytes want(4 * BLOCK, GUARD);

		std::copy(sealed.begin(), sealed.end(), job.blocks);
		std::copy(want.begin(), want.end(), bench.m->buf);
		std::copy_n(&plain[skip], len_bytes, &want[lead]);
		ck_assert(bench.run(_i, GNV_CIPHER_CHECK, job));
		ck_assert(!memcmp(bench.m->buf, want.data(), want.size()));
		job.blocks[bit / 8] ^= 1 << bit % 8;
		ck_assert_int_eq(bench.run(_i, GNV_CIPHER_CHECK, job), !job.crcs);
	}
}
END_TEST

void unit_add_tests(TCase *tests)
{
	tcase_add_loop_test(tests, it_matches_the_standards_vectors, 0, 2);
	tcase_add_loop_test(tests, it_matches_openssl_on_random_blocks, 0, 2);
	tcase_add_loop_test(tests, any_range_is_decrypted_alone_and_any_flipped_bit_is_caught, 0,
			    2);
}
