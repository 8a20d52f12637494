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

/* `to` may be `from`. */
static void trim(struct user_key *to, const struct user_key *from)
{
	const uint8_t *at = from->bytes, *end = at + from->len_bytes;
	volatile uint8_t *out = to->bytes;

	if (from->len_bytes >= 3 && at[0] == 0xef && at[1] == 0xbb && at[2] == 0xbf)
		at += 3;
	while (end > at && (end[-1] == '\n' || end[-1] == '\r'))
		end--;
	for (; at < end; at++)
		if (*at != '\r' || at[1] != '\n')
			*out++ = *at;
	to->len_bytes = out - to->bytes;
}

void user_key_free(struct user_key *key)
{
	if (key)
		secret_free(key->untrimmed);
	secret_free(key);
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

static int trim_file(const char *name, struct user_key **key, struct diag *diag)
{
	struct user_key *file = *key, *trimmed = key_alloc(file->len_bytes);

	if (!trimmed)
		return secret_explain(diag);
	trim(trimmed, file);
	if (trimmed->len_bytes < file->len_bytes)
		trimmed->untrimmed = file;
	else
		secret_free(file);
	*key = trimmed;
	return trimmed->len_bytes ? 0 : diag_set(diag, -EINVAL, "%s: this key file is empty", name);
}

static int hand_over(int err, struct user_key *key, struct user_key **out)
{
	if (err)
		user_key_free(key);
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
	err = err ? explain_read(name, err, diag) : trim_file(name, &key, diag);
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
	trim(key, key);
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
