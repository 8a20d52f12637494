/* A model, for SPIN, of rounds that span two queues and wait for buffers: include/gpunvme/grant.h
 * and wait.h. queue.pml proves each queue's rings, so here a command is only out, posted or reaped.
 * Names and steps are as there.
 *
 * What is proved, for every interleaving:
 * - nobody waits for ever, though deadlines never pass, and tickets are held across any wait;
 * - no queue has more commands than slots, and every slot and buffer comes back.
 *
 * DEPTH, NBUFFERS  of each queue
 * NGROUPS          2 or 3 groups, which make one call each
 * LANES            in a call; each picks its queue, and whether it needs a buffer
 * NTICKETS         asynchronous reads that a group may start first */

#define NSLOTS (DEPTH - 1)
#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define LEAST_GRANT(want) MIN(want, DEPTH / 2)

/* struct gnv_queue, twice. Buffers are alike, so their bits are a count. */
short nfree[2] = NSLOTS;
byte free_buffers[2] = NBUFFERS;
byte async_room[2] = DEPTH / 2 - 1;
byte async_buffers[2] = NBUFFERS / 2;

/* The model's own. */
byte nheld[2], nended;
byte out[2 * NGROUPS], posted[2 * NGROUPS]; /* commands, by group and queue */

#define MINE(q) (2 * _pid + (q))
#define WAITS(q) (out[MINE(q)] + posted[MINE(q)] > 0)
#define WANT(q) (small[q] + (free_buffers[q] > 0 -> large[q] : 0))
#define MAY_TRY(q) (!got[q] && WANT(q) > 0 && nfree[q] >= LEAST_GRANT(WANT(q)))
#define LEFT(q) (small[q] + large[q] > 0)

inline grant_try(q)
{
	d_step { /* the look at the buffers */
		want = (got[q] -> 0 : WANT(q));
		no_buffers[q] = (got[q] -> no_buffers[q] : large[q] > 0 && free_buffers[q] == 0)
	};
	if
	:: want > 0 && nfree[q] >= LEAST_GRANT(want) -> /* count_take() */
		d_step {
			got[q] = (nfree[q] <= 0 -> 0 : MIN(nfree[q], want));
			nfree[q] = nfree[q] - want;
			want = want - got[q]
		};
		d_step { nfree[q] = nfree[q] + want; want = 0 }
	:: atomic { else -> want = 0 }
	fi
}

inline grant_wait()
{
	do
	:: MAY_TRY(0) || MAY_TRY(1) ->
		grant_try(0);
		grant_try(1);
		if
		:: got[0] || got[1] -> break
		:: else
		fi
	od
}

inline submit(q)
{
	got[q]--;
	slots[q]++;
	nheld[q]++;
	assert(nheld[q] <= NSLOTS);
	out[MINE(q)]++
}

inline buffer_take(q)
{
	free_buffers[q]--;
	buffers[q]++
}

/* The lanes that have a reservation, in any order. A small piece may take a buffer that is free. */
#define IS_LARGE(q) (got[q] && large[q] && !no_buffers[q])
#define LANE_OF(q) \
	:: d_step { got[q] && small[q] -> small[q]--; submit(q) } \
	:: d_step { got[q] && small[q] && free_buffers[q] -> small[q]--; buffer_take(q); submit(q) } \
	:: d_step { IS_LARGE(q) && free_buffers[q] -> large[q]--; buffer_take(q); submit(q) } \
	:: d_step { IS_LARGE(q) && !free_buffers[q] -> got[q]--; nfree[q]++ }

inline round_grant()
{
	grant_wait();
	do
	LANE_OF(0)
	LANE_OF(1)
	:: d_step { !got[0] && !got[1] -> no_buffers[0] = 0; no_buffers[1] = 0 }; break
	od
}

/* Only a group that waits for a command reaps that queue, and it does so for everyone. */
#define HAS_POSTED(q) (posted[q] || posted[2 + q] || posted[2 * (NGROUPS - 1) + q])
#define REAP(q) \
	:: d_step { \
		WAITS(q) && HAS_POSTED(q) -> \
		posted[q] = 0; posted[2 + q] = 0; posted[2 * (NGROUPS - 1) + q] = 0 \
	}

inline round_wait()
{
	do
	:: !WAITS(0) && !WAITS(1) -> break
	REAP(0)
	REAP(1)
	od
}

inline round_release(q)
{
	d_step { free_buffers[q] = free_buffers[q] + buffers[q]; buffers[q] = 0 };
	d_step { nheld[q] = nheld[q] - slots[q]; nfree[q] = nfree[q] + slots[q]; slots[q] = 0 }
}

/* A ticket never waits, and its command is of no concern to others: it only holds things. */
#define TICKET_ON(q) \
	:: atomic { \
		want < NTICKETS && async_room[q] && nfree[q] > 0 -> \
		want++; async_room[q]--; nfree[q]--; nheld[q]++; tickets[q]++; \
		if \
		:: async_buffers[q] && free_buffers[q] -> \
			async_buffers[q]--; free_buffers[q]--; ticket_buffers[q]++ \
		:: else \
		fi \
	}

inline await_all(q)
{
	d_step {
		free_buffers[q] = free_buffers[q] + ticket_buffers[q];
		async_buffers[q] = async_buffers[q] + ticket_buffers[q];
		nheld[q] = nheld[q] - tickets[q];
		nfree[q] = nfree[q] + tickets[q];
		async_room[q] = async_room[q] + tickets[q];
		tickets[q] = 0;
		ticket_buffers[q] = 0
	}
}

active [NGROUPS] proctype group()
{
	byte small[2], large[2], got[2], slots[2], buffers[2], tickets[2], ticket_buffers[2], want;
	bit no_buffers[2];

	do
	TICKET_ON(0)
	TICKET_ON(1)
	:: break
	od;
	atomic {
		for (want : 1 .. LANES) {
			if
			:: small[0]++
			:: small[1]++
			:: NBUFFERS > 0 -> large[0]++
			:: NBUFFERS > 0 -> large[1]++
			fi
		};
		want = 0
	};
	do
	:: LEFT(0) || LEFT(1) ->
		round_grant();
		round_wait();
		round_release(0);
		round_release(1)
	:: else -> break
	od;
	await_all(0);
	await_all(1);
	nended++
}

#define POST(i) :: d_step { out[(i) % (2 * NGROUPS)] -> \
	out[(i) % (2 * NGROUPS)]--; posted[(i) % (2 * NGROUPS)]++ }

active proctype controllers()
{
end:	do
	POST(0)
	POST(1)
	POST(2)
	POST(3)
	POST(4)
	POST(5)
	:: timeout -> break
	od;
	assert(nended < NGROUPS || nfree[0] + nfree[1] == 2 * NSLOTS);
	assert(nended < NGROUPS || free_buffers[0] + free_buffers[1] == 2 * NBUFFERS)
}
