/* The calls that common/crypto/cipher.c makes to OpenSSL, which is loaded only for an encrypted
 * volume.
 *
 * A process has one libcrypto.so.3, the first to be loaded. If this library needed it, then
 * `gpunvme run` and `import gpunvme` would force the system's on programs with a newer one. */
#include <dlfcn.h>
#include <openssl/crypto.h>
#include <openssl/provider.h>

#define TEXT(token) #token
#define NUMBER(macro) TEXT(macro)
#define SONAME "libcrypto.so." NUMBER(OPENSSL_SHLIB_VERSION)

/* Set by the first call, which cipher.c makes once, and before any other. */
static struct {
	typeof(OSSL_LIB_CTX_new) *new_context;
	typeof(OSSL_PROVIDER_load) *load;
	typeof(OSSL_PROVIDER_query_operation) *query;
	typeof(OSSL_PROVIDER_get0_provider_ctx) *provider_context;
} real;

OSSL_LIB_CTX *OSSL_LIB_CTX_new(void)
{
	void *library = dlopen(SONAME, RTLD_NOW | RTLD_LOCAL);

	if (!library)
		return NULL;
	*(void **)&real.new_context = dlsym(library, "OSSL_LIB_CTX_new");
	*(void **)&real.load = dlsym(library, "OSSL_PROVIDER_load");
	*(void **)&real.query = dlsym(library, "OSSL_PROVIDER_query_operation");
	*(void **)&real.provider_context = dlsym(library, "OSSL_PROVIDER_get0_provider_ctx");
	return real.new_context && real.load && real.query && real.provider_context
		       ? real.new_context()
		       : NULL;
}

OSSL_PROVIDER *OSSL_PROVIDER_load(OSSL_LIB_CTX *context, const char *name)
{
	return real.load(context, name);
}

const OSSL_ALGORITHM *OSSL_PROVIDER_query_operation(const OSSL_PROVIDER *prov, int operation_id,
						    int *no_cache)
{
	return real.query(prov, operation_id, no_cache);
}

void *OSSL_PROVIDER_get0_provider_ctx(const OSSL_PROVIDER *prov)
{
	return real.provider_context(prov);
}
