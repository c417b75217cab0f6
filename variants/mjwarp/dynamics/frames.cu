// Forward kinematics, and the inertias and motions about each tree's centre of mass, from `qpos`.
//
// One thread works on one link of one world. A body has a link for each of its joints, or one if it has none.
// The thread of a joint's link writes that joint's results, and the thread of a body's last link writes the body's.
//
// frames.py defines these macros:
//   BODIES, JOINTS, DOFS, QPOS, MOCAPS  the model's nbody, njnt, nv, nq and nmocap
//   GEOMS, MOVING_GEOMS, SITES          its ngeom, those geoms that are not static, and its nsite
//   BODY_PARENTS                        the tree, in which the world body has no children
//   LINKS, ROUNDS                       the number of links, and the rounds of pointer jumping that their depth takes
#include "../../rigid/spatial.h"
#include "tree_sums.h"

enum JointType { NO_JOINT = -1, FREE, BALL, SLIDE, HINGE };  // The last four are MuJoCo's mjtJoint.
constexpr float MIN_MASS = 1e-15f;                           // MuJoCo's mjMINVAL.

struct alignas(16) Link {
    short body, mocap;            // `mocap` is -1 for an ordinary body.
    short first_link, last_link;  // Those of the body.
    short joint, joint_type, first_qpos, first_dof;
};

struct Pose {
    Vec3 position;
    Quat rotation;
};

// Returns a pose that is given relative to `frame`, in the coordinates that `frame` is given in.
__device__ Pose operator*(Pose frame, Pose local) {
    return {frame.position + rotate(frame.rotation, local.position), frame.rotation * local.rotation};
}

// The poses of all the links of the block's worlds.
struct LinkPoses {
    Staged<Vec3, LINKS> positions;
    Staged<Quat, LINKS> rotations;

    __device__ Pose get(unsigned slot, int link) const {
        return {positions.rows[slot][link], rotations.rows[slot][link]};
    }

    // Replaces the pose of each thread's link. All threads must call it.
    __device__ void publish(Item link, Pose pose) {
        __syncthreads();
        if (link.slot < WORLDS) {
            positions[link] = pose.position;
            rotations[link] = pose.rotation;
        }
        __syncthreads();
    }
};

struct Joints {
    Parameter<float> qpos0;
    Parameter<Vec3> pos, axis;
    const float (*qpos)[QPOS];
    Vec3 (*xanchor)[JOINTS];
    Vec3 (*xaxis)[JOINTS];
    Spatial (*cdof)[DOFS];
};

struct Bodies {
    const int* rootid;
    Parameter<Vec3> pos, ipos, inertia;
    Parameter<Quat> quat, iquat;
    Parameter<float> mass, subtreemass;
    const Vec3* mocap_pos;
    const Quat* mocap_quat;
    Vec3 (*xpos)[BODIES];
    Quat (*xquat)[BODIES];
    Vec3 (*xipos)[BODIES];
    Quat (*xiquat)[BODIES];
    Vec3 (*subtree_com)[BODIES];
    Inertia (*cinert)[BODIES];
};

// The geoms, or the sites. Of COUNT in all, those that are not among the MOVING keep their poses.
template <int COUNT, int MOVING> struct Attachments {
    const int2* moving;  // The id of each, and the last link of its body.
    Parameter<Vec3> pos;
    Parameter<Quat> quat;
    float* xpos;
    Quat* xquat;

    // Stores the rotations, and stages the positions.
    __device__ void place(Block block, const LinkPoses& poses, Staged<Vec3, MOVING>& positions) const {
        block.for_each<MOVING>([&](Item item) {
            const auto [id, link] = __ldg(moving + item.index);
            const Pose pose = poses.get(item.slot, link) * Pose{pos(item.world, id), quat(item.world, id)};
            positions[item] = pose.position;
            xquat[size_t{item.world} * COUNT + id] = pose.rotation;
        });
    }

    __device__ void store_positions(Block block, const Staged<Vec3, MOVING>& positions) const {
        block.for_each<3 * MOVING>([&](Item word) {
            const int id = __ldg(moving + word.index / 3).x;
            const float* words = &positions.rows[word.slot][0].x;
            xpos[(size_t{word.world} * COUNT + id) * 3 + word.index % 3] = words[word.index];
        });
    }
};

// A link's pose after its joint has moved, and that joint's anchor and axis.
struct LinkFrame {
    Pose pose;
    Vec3 anchor, axis;
};

// Returns the pose from which a link's joint starts, relative to the link's parent.
__device__ Pose pose_before_joint(const Bodies& bodies, Link link, Item item) {
    if (link.body == 0) return {bodies.xpos[item.world][0], bodies.xquat[item.world][0]};
    if (item.index != link.first_link) return {{}, {1, {}}};
    if (MOCAPS > 0 && link.mocap >= 0) {
        const size_t mocap = size_t{item.world} * MOCAPS + link.mocap;
        return {bodies.mocap_pos[mocap], bodies.mocap_quat[mocap]};
    }
    return {bodies.pos(item.world, link.body), bodies.quat(item.world, link.body)};
}

// Returns a link's frame relative to its parent.
__device__ LinkFrame apply_joint(const Joints& joints, Link link, unsigned world, Pose pose) {
    if (link.joint_type == NO_JOINT) return {pose};
    const float* q = joints.qpos[world] + link.first_qpos;
    const Vec3 local_anchor = joints.pos(world, link.joint);
    const Vec3 local_axis = joints.axis(world, link.joint);
    const float displacement = q[0] - joints.qpos0(world, link.first_qpos);
    if (link.joint_type == FREE) {
        const Vec3 position = {q[0], q[1], q[2]};
        return {{position, {q[3], {q[4], q[5], q[6]}}}, position, local_axis};
    }
    const Vec3 anchor = pose.position + rotate(pose.rotation, local_anchor);
    const Vec3 axis = rotate(pose.rotation, local_axis);
    if (link.joint_type == SLIDE) return {{pose.position + displacement * axis, pose.rotation}, anchor, axis};

    float sine, cosine;
    sincosf(displacement / 2, &sine, &cosine);
    const Quat turn =
        link.joint_type == BALL ? normalized({q[0], {q[1], q[2], q[3]}}) : Quat{cosine, sine * local_axis};
    const Quat rotation = pose.rotation * turn;
    return {{anchor - rotate(rotation, local_anchor), rotation}, anchor, axis};
}

// Returns the centre of mass from its product with the mass. Without mass, it is `fallback`.
__device__ Vec3 centre_of_mass(Vec3 moment, float mass, Vec3 fallback) {
    return mass < MIN_MASS ? fallback : 1 / mass * moment;
}

// Returns a body's inertia about a point. Its centre of mass is at `offset` from there.
__device__ Inertia inertia_about(Vec3 offset, float mass, Vec3 principal, Axes axes) {
    const auto rotated = [&](float Vec3::* i, float Vec3::* j) {
        return principal.x * axes.x.*i * axes.x.*j + principal.y * axes.y.*i * axes.y.*j +
               principal.z * axes.z.*i * axes.z.*j;
    };
    const Vec3 moment = mass * offset;
    return {rotated(&Vec3::x, &Vec3::x) + moment.y * offset.y + moment.z * offset.z,
            rotated(&Vec3::y, &Vec3::y) + moment.x * offset.x + moment.z * offset.z,
            rotated(&Vec3::z, &Vec3::z) + moment.x * offset.x + moment.y * offset.y,
            rotated(&Vec3::x, &Vec3::y) - moment.x * offset.y,
            rotated(&Vec3::x, &Vec3::z) - moment.x * offset.z,
            rotated(&Vec3::y, &Vec3::z) - moment.y * offset.z,
            moment,
            mass};
}

// Writes the motion of each of a joint's dofs, about a point that is at `offset` from the joint's anchor.
__device__ void write_motions(Spatial* motions, int joint_type, Vec3 offset, Vec3 axis, const Quat& body_rotation) {
    const auto turning_about = [&](Vec3 direction) { return Spatial{direction, cross(direction, offset)}; };
    if (joint_type == SLIDE || joint_type == HINGE) {
        *motions = joint_type == SLIDE ? Spatial{{}, axis} : turning_about(axis);
        return;
    }
    if (joint_type == FREE) {
        *motions++ = {{}, {1, 0, 0}};
        *motions++ = {{}, {0, 1, 0}};
        *motions++ = {{}, {0, 0, 1}};
    }
    const Axes axes(body_rotation);
    motions[0] = turning_about(axes.x);
    motions[1] = turning_about(axes.y);
    motions[2] = turning_about(axes.z);
}

// `ancestors[round][link]` is the link that is 2^round levels above, or -1. The world body's link is no ancestor.
extern "C" __global__ void body_frames(unsigned worlds, const Link* __restrict__ links,
                                       const short (*__restrict__ ancestors)[LINKS], Bodies bodies, Joints joints,
                                       Attachments<GEOMS, MOVING_GEOMS> geoms, Attachments<SITES, SITES> sites) {
    __shared__ LinkPoses poses;
    __shared__ Staged<Vec3, BODIES> origins, centres, subtree_centres;
    __shared__ Staged<Inertia, BODIES> inertias;
    __shared__ Staged<Vec3, JOINTS> anchors, axes;
    __shared__ Staged<Spatial, DOFS> motions;
    __shared__ Staged<Vec3, MOVING_GEOMS> geom_positions;
    __shared__ Staged<Vec3, SITES> site_positions;

    // Spare threads have no link. They take part in the barriers, and in the work that is not by link.
    const Block block(worlds);
    const unsigned slot = threadIdx.x / LINKS;
    const unsigned world = block.first_world + slot;
    const Item item = {world, slot, threadIdx.x % LINKS};
    const Link link = links[item.index];
    const Item body = {world, slot, unsigned(link.body)};
    const bool has_link = slot < block.world_count;
    const bool has_body = has_link && item.index == link.last_link;
    const bool has_joint = has_link && link.joint_type != NO_JOINT;

    // Find each link's pose relative to its parent. Each round then doubles the number of levels that it spans.
    LinkFrame frame = {};
    if (has_link) frame = apply_joint(joints, link, world, pose_before_joint(bodies, link, item));
    Pose pose = frame.pose;
    if (link.body != 0) pose.rotation = normalized(pose.rotation);
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
        const int ancestor = ancestors[round][item.index];
        poses.publish(item, pose);
        if (has_link && ancestor >= 0) pose = poses.get(slot, ancestor) * pose;
    }
    if (link.body != 0) pose.rotation = normalized(pose.rotation);
    poses.publish(item, pose);

    if (has_joint) {
        if (const int parent = ancestors[0][item.index]; parent >= 0) {
            const Pose above = poses.get(slot, parent);
            frame.anchor = above.position + rotate(above.rotation, frame.anchor);
            frame.axis = rotate(above.rotation, frame.axis);
        }
        anchors.rows[slot][link.joint] = frame.anchor;
        axes.rows[slot][link.joint] = frame.axis;
    }
    Pose inertial = {};
    float mass = 0;
    if (has_body) {
        inertial = pose * Pose{bodies.ipos(world, link.body), bodies.iquat(world, link.body)};
        mass = bodies.mass(world, link.body);
        origins[body] = pose.position;
        centres[body] = inertial.position;
        subtree_centres[body] = mass * inertial.position;
        bodies.xquat[world][link.body] = pose.rotation;
        bodies.xiquat[world][link.body] = inertial.rotation;
    }
    geoms.place(block, poses, geom_positions);
    sites.place(block, poses, site_positions);
    __syncthreads();

    // Sum the moments over each subtree, and divide by its mass.
    sum_subtrees<BODY_PARENTS>(block, subtree_centres.rows, subtree_centres.rows);
    block.store(bodies.xpos, origins);
    block.store(bodies.xipos, centres);
    block.store(joints.xanchor, anchors);
    block.store(joints.xaxis, axes);
    geoms.store_positions(block, geom_positions);
    sites.store_positions(block, site_positions);
    const float subtree_mass = has_body ? bodies.subtreemass(world, link.body) : 0;
    const int root = bodies.rootid[link.body];
    __syncthreads();
    if (has_body && link.body != 0)
        subtree_centres[body] = centre_of_mass(subtree_centres[body], subtree_mass, inertial.position);
    __syncthreads();

    if (has_body && link.body == 0) {
        constexpr int parents[] = {BODY_PARENTS};
        Vec3 moment = subtree_centres[body];
#pragma unroll
        for (int other = 1; other < BODIES; other++)
            if (parents[other] < 0)
                moment = moment + bodies.subtreemass(world, other) * subtree_centres.rows[slot][other];
        subtree_centres[body] = centre_of_mass(moment, subtree_mass, inertial.position);
    }
    if (has_body) {
        const Vec3 offset = inertial.position - subtree_centres.rows[slot][root];
        inertias[body] = inertia_about(offset, mass, bodies.inertia(world, link.body), Axes(inertial.rotation));
    }
    if (has_joint) {
        write_motions(&motions.rows[slot][link.first_dof], link.joint_type,
                      subtree_centres.rows[slot][root] - frame.anchor, frame.axis,
                      poses.rotations.rows[slot][link.last_link]);
    }
    __syncthreads();
    block.store(bodies.subtree_com, subtree_centres);
    block.store(bodies.cinert, inertias);
    block.store(joints.cdof, motions);
}
