"""Works out an encrypted volume's keys and bytes from docs/internals/format.md alone."""

import ctypes
import hashlib
import struct
from ctypes import c_size_t, c_ulonglong, c_void_p

BLOCK = 4096
WRAP_AT, WRAP_BYTES = 152, 104


def volume_key(label, secret):
    """Gives the key and the length of those derived from it, or None if `secret` is wrong."""
    wrap = label[WRAP_AT : WRAP_AT + WRAP_BYTES]
    cipher, _, passes, memory_kib, salt, nonce, sealed = struct.unpack("<4I16s24s48s", wrap)
    sodium = ctypes.CDLL("libsodium.so")
    wrapping, key = ctypes.create_string_buffer(32), ctypes.create_string_buffer(32)
    assert sodium.sodium_init() >= 0
    cost = c_ulonglong(passes), c_size_t(memory_kib << 10)
    length = c_ulonglong(len(secret))
    assert not sodium.crypto_pwhash(wrapping, c_ulonglong(32), secret, length, salt, *cost, 2)
    if sodium.crypto_aead_xchacha20poly1305_ietf_decrypt(
        key, None, None, sealed, c_ulonglong(48), wrap, c_ulonglong(32), nonce, wrapping
    ):
        return None
    return key.raw, {1: 64, 2: 32}[cipher]


def derived_key(image, secret, ino):
    """A file's key, or for inode 0 the metadata's. `image` is the device with the records."""
    with open(image, "rb") as file:
        key, length = volume_key(file.read(BLOCK), secret)
    person = b"gnv-data" if ino else b"gnv-meta"
    salt = struct.pack("<Q", ino)
    return hashlib.blake2b(key=key, digest_size=length, salt=salt, person=person).digest()


def xts(key, tweak, data, encrypt=True):
    ssl = ctypes.CDLL("libcrypto.so")
    algorithm = ssl.EVP_aes_256_xts if len(key) == 64 else ssl.EVP_aes_128_xts
    algorithm.restype = ssl.EVP_CIPHER_CTX_new.restype = c_void_p
    context, out = c_void_p(ssl.EVP_CIPHER_CTX_new()), ctypes.create_string_buffer(len(data))
    iv = tweak.to_bytes(16, "little")
    assert ssl.EVP_CipherInit_ex(context, c_void_p(algorithm()), None, key, iv, int(encrypt))
    assert ssl.EVP_CipherUpdate(context, out, ctypes.byref(ctypes.c_int()), data, len(data))
    ssl.EVP_CIPHER_CTX_free(context)
    return out.raw
