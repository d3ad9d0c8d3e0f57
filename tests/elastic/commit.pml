/* A model of hf_detonation/distributed/commit.py, for spin. docs/protocol.md says what it leaves out.
 *
 * Sets of nodes are bit masks. A message may arrive at any time after it was sent, so a node reads what its peers
 * have sent whenever it is scheduled, until they die. A node's last messages thus reach some peers and not others.
 */

#ifndef N
#define N 3        /* nodes; at most 4 */
#endif
#ifndef ROUNDS
#define ROUNDS 2   /* all may be in flight at once, as with a delay */
#endif
#define VIEWS N    /* each puts out a node, so there can be no more */
#define ALL ((1 << N) - 1)
#define HAS(set, node) (((set) >> (node)) & 1)

byte members[VIEWS] = ALL, kept[VIEWS], newest;   /* the coordinator's views, and the rounds that each keeps */
byte reported, dead, result[ROUNDS + 1];
byte view[N], started[N], held[N], decided[N], report[N];
byte confirms[N * VIEWS];                         /* by node and view, the last round that it has confirmed */
byte inbox[N * (ROUNDS + 1)];                     /* by node and round, whose messages it holds */
bool frozen[N], calm;
hidden byte j;

#define OWN members[view[i]]
#define EACH(test) (test(0) && test(1) && (N < 3 || test(2 % N)) && (N < 4 || test(3 % N)))
#define HEARD(j) (!HAS(OWN, j) || (!HAS(dead, j) && started[j] > held[i]))
#ifdef NO_CONFIRMATIONS
#define CONFIRMED(j) true
#else
#define CONFIRMED(j) (!HAS(OWN, j) || (!HAS(dead, j) && confirms[j * VIEWS + view[i]] > decided[i]))
#endif
#ifdef NO_FREEZE
#define MAY_CONFIRM true
#else
#define MAY_CONFIRM (!frozen[i])
#endif
#define DONE(j) (!HAS(members[newest], j) || HAS(dead, j) || (decided[j] == ROUNDS && view[j] == newest))

inline commit() {
    decided[i]++;
    assert((inbox[i * (ROUNDS + 1) + decided[i]] & OWN) == OWN);     /* it holds every message that counts */
    assert(result[decided[i]] == 0 || result[decided[i]] == OWN);    /* all nodes, even those put out, agree */
    result[decided[i]] = OWN;
    inbox[i * (ROUNDS + 1) + decided[i]] = 0
}

active [N] proctype node() {
    byte i = _pid;
end:
    do
    :: d_step { !HAS(dead, i) && started[i] < ROUNDS -> started[i]++ }
    :: d_step {
        !HAS(dead, i) && MAY_CONFIRM && held[i] < started[i] && EACH(HEARD) ->
        held[i]++;
        inbox[i * (ROUNDS + 1) + held[i]] = OWN;
        confirms[i * VIEWS + view[i]] = held[i]
    }
    :: d_step { !HAS(dead, i) && decided[i] < held[i] && EACH(CONFIRMED) -> commit() }
    :: d_step {  /* asked for a report */
        !HAS(dead, i) && view[i] == newest && !frozen[i] && OWN != 1 << i && (!calm || (OWN & dead) != 0) ->
        frozen[i] = true;
        report[i] = held[i];
        reported = reported | 1 << i
    }
    :: d_step {
        !HAS(dead, i) && view[i] < newest && HAS(members[view[i] + 1], i) ->
#ifndef NO_KEEPING
        do
        :: decided[i] < kept[view[i] + 1] -> commit()
        :: else -> break
        od;
#endif
        view[i]++;
        held[i] = decided[i];
        frozen[i] = false
    }
    :: d_step { !calm && !HAS(dead, i) && (members[newest] & ~dead) != 1 << i -> dead = dead | 1 << i }
    od
}

/* It keeps only nodes that have reported. While faults go on it may put out any others, and later only the dead. */
#define MAY_STAY(set) ((set) <= ALL && ((set) & ~reported) == 0 && ((set) & ~dead) != 0 && (set) != members[newest] \
    && (!calm || (set) == (members[newest] & ~dead)))
#define GRANT(set) :: d_step { MAY_STAY(set) -> grant(set) }

inline grant(staying) {
    newest++;
    members[newest] = staying;
    kept[newest] = ROUNDS;
    for (j : 0 .. N - 1) {
        kept[newest] = (HAS(staying, j) && report[j] < kept[newest] -> report[j] : kept[newest]);
        report[j] = 0
    }
    reported = 0
}

active proctype coordinator() {
end:
    do
    GRANT(1) GRANT(2) GRANT(3) GRANT(4) GRANT(5) GRANT(6) GRANT(7)
    GRANT(8) GRANT(9) GRANT(10) GRANT(11) GRANT(12) GRANT(13) GRANT(14)
    :: d_step { !calm && (reported == 0 || (members[newest] & dead) != 0) -> calm = true }
    od
}

/* When nothing more can happen, every living member has committed every round: none hangs, and none is lost. */
active proctype ending() {
    timeout -> assert(EACH(DONE))
}
