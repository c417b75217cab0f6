// apply_ft (body wrenches to joint forces) with one lane per body. A world gets a warp, or a half or a quarter of one.
//
// A world's trees are packed into parts of up to LANES - 1 bodies, which its lanes take one after another. In a part:
//   1. Each lane loads its body's wrench. A warp vote ends the part early if all are zero.
//   2. Rounds of shuffles leave each lane with the sum over its body's subtree. The wrenches stay in registers.
//   3. Each lane computes the joint force of one dof of its body.
// A world's last lane has no body. It holds zeros, which a lane adds in a round when its sum is already complete.
//
// warp_vote.py builds the tables, and defines these macros:
//   LANES   lanes per world: 8, 16 or 32
//   WORLDS  worlds per block
//   PARTS   parts per world
//   ROUNDS  rounds of shuffles per part
//   PASSES  extra passes per part, for dofs that have no lane of their own
//   ADD     whether to add to qfrc, or to overwrite it
constexpr unsigned FULL_MASK = 0xffffffff;

// Six floats, in the order of `cdof`: torque in a.x, a.y and b.x, then force in b.y, c.x and c.y.
struct Wrench {
    float2 a, b, c;

    // Returns the wrench that another lane of this world holds. `lane` is taken modulo LANES.
    __device__ Wrench from_lane(int lane) const {
        auto shuffle = [=](float2 v) {
            return make_float2(__shfl_sync(FULL_MASK, v.x, lane, LANES), __shfl_sync(FULL_MASK, v.y, lane, LANES));
        };
        return {shuffle(a), shuffle(b), shuffle(c)};
    }

    __device__ float dot(const Wrench& w) const {
        return a.x * w.a.x + a.y * w.a.y + b.x * w.b.x + b.y * w.b.y + c.x * w.c.x + c.y * w.c.y;
    }
};

// What one lane does in one part. If a body has several dofs, spare lanes repeat its sum and take one dof each.
struct __align__(16) LaneTask {
    int body;          // Or -1.
    int root;          // The root body of the body's tree.
    unsigned sources;  // Five bits per round: the lane whose sum to add.
    int dof;           // Or -1.
};

// One world's inputs. A wrench or a motion is three float2.
struct World {
    const float2 *ft, *cdof;
    const float3 *xipos, *subtree_com;
};

// Writes the joint forces of one part to `forces`, and returns whether it has a wrench in any world of the warp.
// `extra_dofs[LANES * pass]` is this lane's dof in an extra pass, as 32 * dof + the lane of the dof's body, or -1.
__device__ bool sum_part(const World& world, const LaneTask task, const int* extra_dofs, float* forces) {
    // The force is (p.x, p.y, q.x), and the torque is (q.y, r.x, r.y).
    float2 p = {}, q = {}, r = {};
    if (task.body >= 0) {
        const float2* ft = world.ft + 3 * task.body;
        p = ft[0], q = ft[1], r = ft[2];
    }
    const auto bits = [](float2 v) { return __float_as_uint(v.x) | __float_as_uint(v.y); };
    const bool has_wrench = (bits(p) | bits(q) | bits(r)) << 1;  // The shift drops the sign, so -0 counts as zero.
    if (!__any_sync(FULL_MASK, has_wrench)) {
        const auto clear = [=](int dof) {
            if (dof >= 0) forces[dof] = 0;
        };
        clear(task.dof);
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) clear(extra_dofs[LANES * pass] >> 5);
        return false;
    }

    // A dof's motion is loaded before the sums that it is needed for, so that all these loads are in flight together.
    const auto load_motion = [=](int dof) {
        const float2* motion = world.cdof + 3 * dof;
        return dof >= 0 ? Wrench{motion[0], motion[1], motion[2]} : Wrench{};
    };
    const Wrench motion = load_motion(task.dof);

    // Take the wrench about the tree's centre of mass: torque += (x, y, z) cross force.
    Wrench sum = {{q.y, r.x}, {r.y, p.x}, {p.y, q.x}};
    if (has_wrench) {
        const float3 position = world.xipos[task.body], centre = world.subtree_com[task.root];
        const float x = position.x - centre.x, y = position.y - centre.y, z = position.z - centre.z;
        sum.a.x = fmaf(y, q.x, fmaf(-z, p.y, sum.a.x));
        sum.a.y = fmaf(z, p.x, fmaf(-x, q.x, sum.a.y));
        sum.b.x = fmaf(x, p.y, fmaf(-y, p.x, sum.b.x));
    }

#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const Wrench other = sum.from_lane(task.sources >> 5 * round);
        sum = {{sum.a.x + other.a.x, sum.a.y + other.a.y},
               {sum.b.x + other.b.x, sum.b.y + other.b.y},
               {sum.c.x + other.c.x, sum.c.y + other.c.y}};
    }

    // A dof's joint force is the dot product of its motion with its body's sum.
    if (task.dof >= 0) forces[task.dof] = motion.dot(sum);
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        const int dof_and_lane = extra_dofs[LANES * pass], dof = dof_and_lane >> 5;
        const float force = load_motion(dof).dot(sum.from_lane(dof_and_lane));
        if (dof >= 0) forces[dof] = force;
    }
    return true;
}

// The block collects its worlds' joint forces in shared memory, and writes them to qfrc as one contiguous range.
// With a multiple of eight worlds per block, that range consists of whole 32-byte sectors.
extern "C" __global__ void vote_and_shuffle(const LaneTask* __restrict__ tasks,  // [PARTS][LANES]
                                            const int* __restrict__ extra_dofs,  // [PARTS][PASSES][LANES]
                                            unsigned worlds, unsigned nbody, unsigned nv, const float2* __restrict__ ft,
                                            const float3* __restrict__ xipos, const float3* __restrict__ subtree_com,
                                            const float2* __restrict__ cdof, float* __restrict__ qfrc) {
    extern __shared__ float forces[];  // [WORLDS][nv]
    const unsigned first_world = blockIdx.x * WORLDS;
    const unsigned slot = threadIdx.x / LANES, lane = threadIdx.x % LANES;
    // Every lane must take part in the shuffles. Those past the last world repeat it, and their forces are dropped.
    const unsigned own_world = min(first_world + slot, worlds - 1);
    const unsigned first_body = own_world * nbody, first_dof = own_world * nv;
    const World world = {ft + 3ull * first_body, cdof + 3ull * first_dof, xipos + first_body, subtree_com + first_body};
    bool has_wrench = false;
#pragma unroll 1
    for (int part = 0; part < PARTS; part++) {
        const int* part_dofs = extra_dofs + LANES * PASSES * part + lane;
        has_wrench |= sum_part(world, tasks[LANES * part + lane], part_dofs, forces + slot * nv);
    }
    if (!__syncthreads_or(has_wrench) && ADD) return;
    qfrc += first_world * nv;
#pragma unroll 1
    for (unsigned n = threadIdx.x; n < min(worlds - first_world, WORLDS) * nv; n += LANES * WORLDS)
        qfrc[n] = ADD ? qfrc[n] + forces[n] : forces[n];
}
