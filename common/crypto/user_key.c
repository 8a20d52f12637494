/* Reads keys straight into locked memory, past stdio's buffers. */
#include "common/crypto/user_key.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <termios.h>
#include <unistd.h>

#include "common/crypto/secret.h"
#include "common/util.h"

#define FIRST_ROOM_BYTES 4000
#define LINE_BYTES 4096 /* a terminal cuts a longer line to this, with its newline */

static struct user_key *key_alloc(size_t room_bytes)
{
	return secret_alloc(sizeof(struct user_key) + room_bytes);
}

/* The C library's memcpy() would leave the key in vector registers, which a core dump has. */
static void copy_bytes(volatile uint8_t *dst, const uint8_t *src, size_t len_bytes)
{
	for (size_t i = 0; i < len_bytes; i++)
		dst[i] = src[i];
}

static int read_all(int fd, struct user_key **key)
{
	size_t room_bytes = 0;
	struct stat st;

	/* Or the limit on locked memory would be met first, and be blamed. */
	if (!fstat(fd, &st) && S_ISREG(st.st_mode) && st.st_size > USER_KEY_MAX_BYTES)
		return -EFBIG;
	for (;;) {
		size_t len_bytes = *key ? (*key)->len_bytes : 0;
		ssize_t got;

		if (len_bytes > USER_KEY_MAX_BYTES)
			return -EFBIG;
		if (len_bytes == room_bytes) {
			struct user_key *old = *key;

			room_bytes =
				MIN(MAX(4 * room_bytes, FIRST_ROOM_BYTES), USER_KEY_MAX_BYTES + 1);
			*key = key_alloc(room_bytes);
			if (*key && old)
				copy_bytes((*key)->bytes, old->bytes, len_bytes);
			secret_free(old);
			if (!*key)
				return -ENOMEM;
		}
		got = TEMP_FAILURE_RETRY(
			read(fd, (*key)->bytes + len_bytes, room_bytes - len_bytes));
		(*key)->len_bytes = len_bytes + MAX(got, 0);
		if (got <= 0)
			return got ? -errno : 0;
	}
}

static bool is_utf8(const uint8_t *bytes, size_t len_bytes)
{
	unsigned nfollowing = 0;

	for (size_t i = 0; i < len_bytes; i++) {
		uint8_t byte = bytes[i];

		if ((byte >> 6 == 2) != (nfollowing != 0))
			return false;
		if (nfollowing)
			nfollowing--;
		else if (byte >= 0xc2 && byte <= 0xf4)
			nfollowing = 1 + (byte >= 0xe0) + (byte >= 0xf0);
		else if (byte >= 0x80)
			return false;
	}
	return !nfollowing;
}

/* No control character but tabs and line ends; and UTF-8, or three quarters ASCII, as Latin-1 is.
 * 32 random bytes pass 1 time in 10^5, and lose a byte for it 1 time in 10^7. Volumes depend on
 * this rule, so it cannot change. */
static bool is_text(const uint8_t *bytes, size_t len_bytes)
{
	size_t nascii = 0, nother = 0;

	for (size_t i = 0; i < len_bytes; i++) {
		uint8_t byte = bytes[i];

		if (byte >= 0x80)
			nother++;
		else if ((byte >= ' ' && byte <= '~') || byte == '\t')
			nascii++;
		else if (byte != '\r' && byte != '\n')
			return false;
	}
	return nascii >= 3 * nother || is_utf8(bytes, len_bytes);
}

/* A byte order mark, and then a line that ends, or characters that are all below U+0100. */
static bool is_utf16(const uint8_t *bytes, size_t len_bytes)
{
	size_t high;

	if (len_bytes < 4 || len_bytes % 2 || bytes[0] < 0xfe || (bytes[0] ^ bytes[1]) != 1)
		return false;
	high = bytes[0] == 0xff;
	if (!bytes[len_bytes - 2 + high] && bytes[len_bytes - 2 + !high] == '\n')
		return true;
	for (size_t i = 2; i < len_bytes; i += 2)
		if (bytes[i + high] || !bytes[i + !high])
			return false;
	return true;
}

static void trim_text(struct user_key *key)
{
	const uint8_t *end = key->bytes + key->len_bytes, *from = key->bytes;
	volatile uint8_t *to = key->bytes;

	if (key->len_bytes >= 3 && from[0] == 0xef && from[1] == 0xbb && from[2] == 0xbf)
		from += 3;
	while (end > from && (end[-1] == '\n' || end[-1] == '\r'))
		end--;
	for (; from < end; from++)
		if (*from != '\r' || from[1] != '\n')
			*to++ = *from;
	key->len_bytes = to - key->bytes;
	key->is_text = true;
}

static int explain_read(const char *name, int err, struct diag *diag)
{
	if (err == -ENOMEM)
		return secret_explain(diag);
	if (err == -EFBIG)
		return diag_set(diag, err, "%s: is too large for a key file; the limit is 1 MiB",
				name);
	return diag_set(diag, err, "%s: cannot read this key file: %s", name, strerror(-err));
}

static int interpret(const char *name, struct user_key *key, struct diag *diag)
{
	if (is_utf16(key->bytes, key->len_bytes))
		return diag_set(diag, -EINVAL, "%s: this key file is UTF-16; save it as UTF-8",
				name);
	if (is_text(key->bytes, key->len_bytes))
		trim_text(key);
	return key->len_bytes ? 0 : diag_set(diag, -EINVAL, "%s: this key file is empty", name);
}

static int hand_over(int err, struct user_key *key, struct user_key **out)
{
	if (err)
		secret_free(key);
	else
		*out = key;
	return err;
}

int user_key_read(const char *path, struct user_key **out, struct diag *diag)
{
	bool is_stdin = strcmp(path, "-") == 0;
	const char *name = is_stdin ? "standard input" : path;
	struct user_key *key = NULL;
	int fd, err;

	if (!*path)
		return diag_set(diag, -EINVAL, "the key file's name is empty");
	if (is_stdin && isatty(STDIN_FILENO))
		return user_key_ask("Passphrase: ", false, out, diag);
	fd = is_stdin ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
	if (fd < 0)
		return explain_read(name, -errno, diag);
	err = read_all(fd, &key);
	if (!is_stdin)
		close(fd);
	err = err ? explain_read(name, err, diag) : interpret(name, key, diag);
	return hand_over(err, key, out);
}

static int read_line(int signal_fd, struct user_key *key)
{
	struct pollfd fds[] = { { signal_fd, POLLIN, 0 }, { STDIN_FILENO, POLLIN, 0 } };
	struct signalfd_siginfo signal;

	while (!key->len_bytes || key->bytes[key->len_bytes - 1] != '\n') {
		ssize_t got;

		if (key->len_bytes == LINE_BYTES)
			return -E2BIG;
		if (TEMP_FAILURE_RETRY(poll(fds, ARRAY_SIZE(fds), -1)) < 0)
			return -errno;
		if (fds[0].revents)
			return read(signal_fd, &signal, sizeof(signal)) < 0 ? -errno : -ECANCELED;
		got = read(STDIN_FILENO, key->bytes + key->len_bytes, LINE_BYTES - key->len_bytes);
		if (got <= 0)
			return got ? -errno : -ECANCELED;
		key->len_bytes += got;
	}
	return key->len_bytes == LINE_BYTES ? -E2BIG : 0;
}

/* A signal ends the question, and not the program, so that the echo is always put back. */
static int ask_quietly(const char *prompt, struct user_key *key)
{
	static const int endings[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP };
	struct termios before, quiet;
	sigset_t signals, old;
	int signal_fd, err;

	if (tcgetattr(STDIN_FILENO, &before))
		return -errno;
	quiet = before;
	quiet.c_lflag = (quiet.c_lflag & ~ECHO) | ICANON;
	quiet.c_iflag |= ICRNL;
	sigemptyset(&signals);
	for (size_t i = 0; i < ARRAY_SIZE(endings); i++)
		sigaddset(&signals, endings[i]);
	signal_fd = signalfd(-1, &signals, SFD_CLOEXEC);
	if (signal_fd < 0)
		return -errno;
	pthread_sigmask(SIG_BLOCK, &signals, &old);
	err = tcsetattr(STDIN_FILENO, TCSANOW, &quiet) ? -errno : 0;
	if (!err) {
		fputs(prompt, stderr);
		err = read_line(signal_fd, key);
		tcsetattr(STDIN_FILENO, err ? TCSAFLUSH : TCSANOW, &before);
		fputc('\n', stderr);
	}
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	close(signal_fd);
	return err;
}

static int ask(const char *prompt, struct user_key **out, struct diag *diag)
{
	struct user_key *key = *out = key_alloc(LINE_BYTES);
	int err;

	if (!key)
		return secret_explain(diag);
	err = ask_quietly(prompt, key);
	if (err == -ECANCELED)
		return diag_set(diag, err, "cancelled, with no passphrase given");
	if (err == -E2BIG)
		return diag_set(diag, err, "the passphrase is too long to type; use a key file");
	if (err)
		return diag_set(diag, err, "cannot read a passphrase: %s", strerror(-err));
	trim_text(key);
	return key->len_bytes ? 0 : diag_set(diag, -EINVAL, "the passphrase is empty");
}

static bool same_key(const struct user_key *a, const struct user_key *b)
{
	const volatile uint8_t *bytes = a->bytes;
	bool same = a->len_bytes == b->len_bytes;

	for (size_t i = 0; same && i < a->len_bytes; i++)
		same = bytes[i] == b->bytes[i];
	return same;
}

int user_key_ask(const char *prompt, bool confirm, struct user_key **out, struct diag *diag)
{
	struct user_key *key = NULL, *again = NULL;
	int err;

	if (!isatty(STDIN_FILENO))
		return -ENOTTY;
	err = ask(prompt, &key, diag);
	if (!err && confirm)
		err = ask("The same again: ", &again, diag);
	if (!err && confirm && !same_key(key, again))
		err = diag_set(diag, -EINVAL, "the two passphrases differ");
	secret_free(again);
	return hand_over(err, key, out);
}
