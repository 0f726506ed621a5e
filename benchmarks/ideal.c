// fastbuf's rows, handled by loops that have every size compiled in and check nothing. They leave out the
// pool, so a next_obs is wrong where an episode ends. ideal.py defines the names in capitals.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define OBS (FRAMES * FRAME)
#define LEAD (ROW > 1024 ? 2 : 12)

typedef struct {
    int64_t pool, step;
    int32_t next, env;
    float reward;
    int32_t ended;
    char frame[FRAME], action[ACTION], padding[ROW - 32 - FRAME - ACTION];
} Row;

// The arrays of a batch, or those of an add.
typedef struct {
    char *obs, *action, *next_obs;
    float *reward, *discount, *weight;
    int64_t* ids;
    char* goal;
} Columns;

Row* ring;
Columns batches[2], batch, inputs[1000];
char heads[ENVS][OBS];
double tree[8 << 19];  // node i has the children 8i to 8i + 7, and the root is 1
float errors[SIZE];
int64_t count, calls, input_count;

static uint64_t random_bits(void) {
    uint64_t x = ++count * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

static int64_t below(int64_t bound) { return (unsigned __int128)random_bits() * bound >> 64; }

static void ask_for(Row* row, int size) {
    for (int at = 0; at < MIN(size, 512); at += 64) __builtin_prefetch((char*)row + at);
}

static void copy_obs(char* target, Row* row) {
    for (int k = 0; k < FRAMES; k++) memcpy(target + k * FRAME, row[k * ENVS].frame, FRAME);
}

static void next_batch(void) { batch = batches[++calls % 2]; }

void draw(void) {
    next_batch();
    for (int i = 0; i < SIZE; i++) batch.ids[i] = below(DRAWN);
}

static void gather(int64_t first, int64_t stop) {
    for (int64_t i = first - LEAD; i < stop; i++) {
        for (int t = 0; t <= STEPS && i + LEAD < stop; t++)
            ask_for(ring + batch.ids[i + LEAD] + t * ENVS, t == 0 ? ROW : t == STEPS ? 32 + FRAME : 1);
        if (i < first) continue;
        Row *row = ring + batch.ids[i], *last = row;
        float reward = row->reward, discount = 0.99f;
        for (int t = 1; t < STEPS && !last->ended; t++, discount *= 0.99f)
            last += ENVS, reward += discount * last->reward;
        batch.reward[i] = reward, batch.discount[i] = last->ended ? 0 : discount;
        copy_obs(batch.obs + i * OBS, row);
        memcpy(batch.action + i * ACTION, row->action, ACTION);
        copy_obs(batch.next_obs + i * OBS, last + ENVS);
    }
}

void first_half(void) { gather(0, SIZE / 2); }
void second_half(void) { gather(SIZE / 2, SIZE); }
void sample(void) { draw(), gather(0, SIZE); }

void with_goals(void) {
    static int64_t goals[SIZE];
    sample();
    for (int i = 0; i < SIZE; i++) {
        int64_t kind = below(10), id = batch.ids[i];
        goals[i] = kind < 2 ? id : below(DRAWN);
        if (kind >= 2 && kind < 7) {
            int64_t later = id + 1 + (int64_t)(logf((below(1 << 24) + 1) * 0x1p-24f) / logf(0.99f));
            goals[i] = MIN(later, DRAWN);
        }
        ask_for(ring + goals[i], 32 + FRAME);
    }
    for (int i = 0; i < SIZE; i++) copy_obs(batch.goal + i * OBS, ring + goals[i]);
}

// SIZE rows in episodes of EPISODE steps.
void episodes(void) {
    next_batch();
    for (int i = 0; i < SIZE; i += EPISODE) {
        int64_t first = below(DRAWN / EPISODE) * EPISODE;
        for (int t = 0; t < EPISODE; t++) {
            Row* row = ring + (batch.ids[i + t] = first + t);
            copy_obs(batch.obs + (i + t) * OBS, row);
            memcpy(batch.action + (i + t) * ACTION, row->action, ACTION);
            batch.reward[i + t] = row->reward, batch.discount[i + t] = row->ended;
        }
    }
}

static double sum(double* node) {
    return ((node[0] + node[1]) + (node[2] + node[3])) + ((node[4] + node[5]) + (node[6] + node[7]));
}

void fill_tree(void) {
    for (int64_t i = 0; i < DRAWN; i++) tree[LEAVES + i] = 1;
    for (int64_t i = (LEAVES + DRAWN) / 8; i > 0; i--) tree[i] = sum(tree + 8 * i);
}

void by_priority(void) {
    static double targets[SIZE];
    double least = tree[1];
    next_batch();
    int64_t* nodes = batch.ids;
    for (int i = 0; i < SIZE; i++) nodes[i] = 1, targets[i] = (random_bits() >> 12) * 0x1p-52 * tree[1];
    for (int64_t level = 1; level < LEAVES; level *= 8)
        for (int i = 0; i < SIZE; i++) {
            double *node = tree + 8 * nodes[i], before[8] = {0};
            int child = 0;
            for (int k = 1; k < 8; k++) before[k] = before[k - 1] + node[k - 1];
            for (int k = 1; k < 8; k++) child += targets[i] >= before[k];
            targets[i] -= before[child], nodes[i] = 8 * nodes[i] + child;
            if (8 * level < LEAVES) __builtin_prefetch(tree + 8 * nodes[i]);
        }
    for (int i = 0; i < SIZE; i++) least = MIN(least, tree[nodes[i]]);
    for (int i = 0; i < SIZE; i++) {
        batch.weight[i] = powf(least / tree[nodes[i]], 0.4f);
        nodes[i] = MIN(nodes[i] - LEAVES, DRAWN - 1);
    }
    gather(0, SIZE);
}

void update_priorities(void) {
    static int64_t nodes[SIZE];
    for (int i = 0; i < SIZE; i++) tree[nodes[i] = LEAVES + batch.ids[i]] = pow(errors[i] + 1e-6, 0.6);
    for (int64_t level = 1; level < LEAVES; level *= 8)
        for (int i = 0; i < SIZE; i++) nodes[i] /= 8, tree[nodes[i]] = sum(tree + 8 * nodes[i]);
}

// A step of each env, or SIZE steps of one. One pass compares and writes, so it could not refuse a step.
void add(void) {
    Columns in = inputs[calls++ % input_count];
    if (count + SIZE > ROWS || count == 0) count = ENVS;
    for (int64_t i = 0; i < SIZE; i++, count++) {
        Row* row = ring + count;
        char *obs = in.obs + i * OBS, *head = heads[i % ENVS];
        for (int at = 0; at < ROW; at += 64) __builtin_prefetch((char*)row + 2048 + at, 1);
        int goes_on = !memcmp(obs, ENVS == 1 && i ? in.next_obs + (i - 1) * OBS : head, OBS);
        row->pool = 0, row->step = goes_on * (row[-ENVS].step + 1), row->next = 0, row->env = i % ENVS;
        row->reward = in.reward[i], row->ended = in.discount[i] == 0, row[-ENVS].next = ENVS;
        memcpy(row->frame, obs, FRAME);
        memcpy(row->action, in.action + i * ACTION, ACTION);
        if (ENVS > 1 || i == SIZE - 1) memcpy(head, in.next_obs + i * OBS, OBS);
    }
}
