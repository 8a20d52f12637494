/* A model of the queue pair in include/gpunvme/queue.h, grant.h and wait.h, for SPIN. An inline stands
 * for the function of the same name with gnv_ before it, and a step for one access to shared
 * memory. Memory is sequentially consistent here; tests/lib/test_ordering.py checks the fences.
 *
 * What is proved, for every interleaving:
 * - nobody waits for ever (SPIN's invalid end states), though deadlines never pass here;
 * - each command is fetched, completed and reaped once (`life`), and its slot has one holder;
 * - no SQE is overwritten before its fetch, and no CQE before its reaping;
 * - a command that is ready is rung even if nobody waits for it.
 *
 * A poll that can change nothing is a blocked guard, so that a livelock shows as a deadlock.
 *
 * DEPTH     of the queue: 2 or 4
 * NGROUPS   groups of lanes; a host thread is a group of one
 * LANES     the most in a group
 * NROUNDS   blocking rounds for each group; 0 for any number, so that the rings wrap
 * NTICKETS  asynchronous reads that a group may hold across those rounds
 * START     where the counters begin, below DEPTH */

#define NSLOTS (DEPTH - 1)
#define LEAST_GRANT(want) ((want) < DEPTH / 2 -> (want) : DEPTH / 2)
#define HAS(set, slot) (((set) >> (slot)) & 1)
#define COUNT(set) (HAS(set, 0) + HAS(set, 1) + HAS(set, 2))
#define LOWEST(set) (HAS(set, 0) -> 0 : (HAS(set, 1) -> 1 : 2))

/* struct gnv_queue. The head counts two laps, for the phase; positions and the tail need only one. */
short nfree = NSLOTS;
short async_room = DEPTH / 2 - 1;
byte free_slots = (1 << NSLOTS) - 1;
byte next_position = START, tail = START, head = START;
bit tail_lock, head_lock;
byte ready[DEPTH];
byte done; /* the completion table, a bit for each slot */

/* What the controller sees. An entry holds its CID + 1, and 0 once it has been consumed. */
byte sq[DEPTH], cq[DEPTH];
byte cq_phases = (1 << START) - 1;
byte sq_doorbell = START, cq_doorbell = START;

/* The model's own. */
mtype = { HELD, WRITTEN, FETCHED, POSTED, REAPED };
mtype life[NSLOTS]; /* 0: free */
byte npublishers;   /* between a mark and the end of its sq_publish() */

#define SQ_HAS_READY (ready[tail] != 0)
#define CQ_PEEK(position) (HAS(cq_phases, (position) % DEPTH) == ((position) / DEPTH + 1) % 2)

inline advance(slot, from, to)
{
	assert(life[slot] == from);
	life[slot] = to
}

/* Sets `got`. Its first look at the count is the caller's guard. */
inline count_take(count, want)
{
	d_step {
		got = (count <= 0 -> 0 : (count < want -> count : want));
		count = count - want
	};
	if
	:: got < want -> count = count + want - got
	:: else
	fi
}

inline slots_reserve_async()
{
	if
	:: async_room >= 1 -> count_take(async_room, 1)
	:: else
	fi;
	if
	:: got > 0 && nfree >= 1 ->
		count_take(nfree, 1);
		async_room = async_room + 1 - got
	:: got > 0 && nfree < 1 -> atomic { async_room++; got = 0 }
	:: else
	fi
}

/* Turns `got` reservations into the set `slots`. */
inline round_deal()
{
	do
	:: d_step {
		got > 0 ->
		assert(free_slots != 0);
		i = LOWEST(free_slots);
		free_slots = free_slots & ~(1 << i);
		advance(i, 0, HELD);
		slots = slots | 1 << i;
		got--;
		i = 0
	}
	:: else -> break
	od
}

inline slots_free(set)
{
	do
	:: d_step {
		set != 0 ->
		i = LOWEST(set);
		advance(i, REAPED, 0);
		free_slots = free_slots | 1 << i;
		set = set & ~(1 << i);
		got++;
		i = 0
	}
	:: else -> break
	od;
	atomic { nfree = nfree + got; got = 0 } /* slots_announce() */
}

inline sq_claim_ready()
{
	at = tail;
	do
	:: d_step {
		ready[at] != 0 -> /* only the lock's holder clears a mark */
		i = ready[at];
		ready[at] = 0;
		at = (at + i) % DEPTH;
		i = 0
	}
	:: else -> break
	od;
	atomic { tail = at; at = 0 }
}

/* The caller has counted itself in npublishers. */
inline sq_publish()
{
	do
	:: at = tail;
		if
		:: d_step { ready[at] == 0 -> at = 0 }; break
		:: d_step { ready[at] != 0 -> at = 0 }
		fi;
		if
		:: tail_lock -> break
		:: d_step { !tail_lock -> tail_lock = 1 }
		fi;
		sq_claim_ready();
		sq_doorbell = tail;
		tail_lock = 0 /* and look again */
	od;
	atomic {
		npublishers--;
		assert(npublishers > 0 || !SQ_HAS_READY)
	}
}

inline round_submit()
{
	atomic { at = next_position; next_position = (next_position + COUNT(slots)) % DEPTH };
	d_step { /* sq_write(), in each lane */
		for (i : 0 .. NSLOTS - 1) {
			if
			:: HAS(slots, i) ->
				done = done & ~(1 << i);
				assert(sq[(at + got) % DEPTH] == 0);
				sq[(at + got) % DEPTH] = i + 1;
				advance(i, HELD, WRITTEN);
				got++
			:: else
			fi
		};
		got = 0;
		i = 0
	};
	d_step { ready[at] = COUNT(slots); at = 0; npublishers++ }; /* sq_mark_ready() */
	sq_publish()
}

inline cq_reap()
{
	at = head;
	do
	:: d_step {
		CQ_PEEK(at) ->
		assert(cq[at % DEPTH] != 0);
		i = cq[at % DEPTH] - 1;
		cq[at % DEPTH] = 0;
		advance(i, POSTED, REAPED);
		done = done | 1 << i; /* cq_record() */
		at = (at + 1) % (2 * DEPTH);
		i = 0
	}
	:: else -> break
	od;
	cq_doorbell = at % DEPTH;
	d_step { head = at; at = 0 };
	head_lock = 0
}

/* It neither rings nor reaps. */
inline grant_wait(want)
{
	do
	:: nfree >= LEAST_GRANT(want) ->
		count_take(nfree, want);
		if
		:: got > 0 -> break
		:: else
		fi
	od;
	round_deal()
}

inline round_wait(set)
{
	do
	:: (done & set) == set -> break
	:: d_step { (done & set) != set && !head_lock -> head_lock = 1 }; /* cq_lock() */
		if
		:: CQ_PEEK(head) -> cq_reap()
		:: else -> head_lock = 0; CQ_PEEK(head) || (done & set) == set
		fi
	od
}

inline blocking_round(want)
{
	grant_wait(want);
	round_submit();
	round_wait(slots);
	slots_free(slots)
}

/* Never waits. A read that gets no slot is left for a blocking round. */
inline read_async()
{
	slots_reserve_async();
	if
	:: got > 0 ->
		round_deal();
		round_submit();
		atomic { tickets = tickets | slots; slots = 0 }
	:: else
	fi
}

inline await()
{
	d_step { slots = 1 << LOWEST(tickets); tickets = tickets & ~slots };
	round_wait(slots);
	slots_free(slots);
	async_room++
}

active [NGROUPS] proctype group()
{
	byte slots, tickets, want, got, at, i, nrounds, ntries;

	do
	:: d_step { ntries < NTICKETS -> ntries++ }; read_async()
	:: break
	od;
	ntries = 0;
	do
	:: NROUNDS == 0 || nrounds < NROUNDS ->
		atomic {
			nrounds = nrounds + (NROUNDS > 0);
			if
			:: want = 1
			:: want = LANES
			fi
		};
		blocking_round(want);
		want = 0
	:: break
	od;
	do
	:: tickets != 0 -> await()
	:: else -> break
	od;
	nrounds = 0
}

inline post(slot)
{
	assert(cq[cq_tail % DEPTH] == 0);
	cq[cq_tail % DEPTH] = slot + 1;
	cq_phases = cq_phases ^ 1 << cq_tail % DEPTH;
	cq_tail = (cq_tail + 1) % (2 * DEPTH);
	life[slot] = POSTED
}

#define MAY_POST(slot) \
	(slot < NSLOTS && life[slot % NSLOTS] == FETCHED && (cq_tail + 1) % DEPTH != cq_doorbell)

/* Fetches in order, and completes in any. */
active proctype controller()
{
	byte sq_head = START, cq_tail = START;

end:	do
	:: d_step {
		sq_head != sq_doorbell ->
		assert(sq[sq_head] != 0);
		advance(sq[sq_head] - 1, WRITTEN, FETCHED);
		sq[sq_head] = 0;
		sq_head = (sq_head + 1) % DEPTH
	}
	:: d_step { MAY_POST(0) -> post(0) }
	:: d_step { MAY_POST(1) -> post(1 % NSLOTS) }
	:: d_step { MAY_POST(2) -> post(2 % NSLOTS) }
	:: timeout -> break
	od;
	assert(nfree == COUNT(free_slots)) /* all is still, so the count must be exact */
}
