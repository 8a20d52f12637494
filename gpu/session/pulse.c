/* The thread that beats the pulse. */
#include "gpu/session/pulse.h"

#include "common/thread.h"
#include "common/util.h"
#include "gpunvme/arch.h"

#define BEAT_NS (4 * NS_PER_MS)

static void *beat(void *arg)
{
	struct pulse *pulse = arg;

	pthread_mutex_lock(&pulse->lock);
	for (uint32_t count = 1; !pulse->stopping; count++) {
		for (size_t i = 0; i < ARRAY_SIZE(pulse->words); i++)
			if (pulse->words[i])
				gnv_store_relaxed(pulse->words[i], count);
		pthread_mutex_unlock(&pulse->lock);
		sleep_ns(BEAT_NS);
		pthread_mutex_lock(&pulse->lock);
		while (!pulse->beating && !pulse->stopping)
			pthread_cond_wait(&pulse->changed, &pulse->lock);
	}
	pthread_mutex_unlock(&pulse->lock);
	return NULL;
}

int pulse_start(struct pulse *pulse)
{
	pthread_mutex_init(&pulse->lock, NULL);
	pthread_cond_init(&pulse->changed, NULL);
	return thread_start(&pulse->thread, "gnv-pulse", beat, pulse);
}

static void set_flag(struct pulse *pulse, bool *flag, bool value)
{
	pthread_mutex_lock(&pulse->lock);
	*flag = value;
	pthread_cond_signal(&pulse->changed);
	pthread_mutex_unlock(&pulse->lock);
}

void pulse_stop(struct pulse *pulse)
{
	set_flag(pulse, &pulse->stopping, true);
	pthread_join(pulse->thread, NULL);
}

void pulse_set_word(struct pulse *pulse, uint32_t queue_id, uint32_t *word)
{
	pthread_mutex_lock(&pulse->lock);
	pulse->words[queue_id] = word;
	pthread_mutex_unlock(&pulse->lock);
}

void pulse_set_beating(struct pulse *pulse, bool beating)
{
	set_flag(pulse, &pulse->beating, beating);
}
