// The force and the state of a constraint row, given its residual jaref = J qacc - aref.
#pragma once

// MuJoCo's mjtConstraint and mjtConstraintState.
enum RowType { EQUALITY = 0, FRICTION_DOF = 1, FRICTION_TENDON = 2, CONTACT_ELLIPTIC = 7 };
enum RowState { SATISFIED, QUADRATIC, LINEAR_NEGATIVE, LINEAR_POSITIVE, CONE };

// The arrays that are indexed by world and row.
struct Rows {
    const int (*type)[NJMAX], (*contact)[NJMAX];
    const float (*D)[PADDED_NJMAX], (*aref)[NJMAX], (*friction_loss)[NJMAX];
    float (*jaref)[NJMAX], (*force)[NJMAX];
    int (*state)[PADDED_NJMAX];
    bool (*is_quadratic)[NJMAX];  // It is written only for pyramidal cones.
};

// What only elliptic cones need.
struct Cones {
    const float* impratio_invsqrt;  // It has IMPRATIOS entries, which the worlds use in turn.
    const float (*friction)[5];
    const int *condim, (*efc_address)[ADDRESSES];
};

struct Force {
    float value;
    RowState state;
};

// Divides as MuJoCo Warp does, with its smallest value in place of zero.
__device__ float safe_divide(float x, float y) { return x / (y != 0 ? y : 1e-15f); }

// Returns the force of one row of an elliptic contact. It reads the residuals of all of the contact's rows.
__device__ Force elliptic_force(const Rows& rows, const Cones& cones, unsigned world, int row, Force quadratic) {
    const int contact = rows.contact[world][row], normal_row = cones.efc_address[contact][0];
    const float* friction = cones.friction[contact];
    const float mu = friction[0] * cones.impratio_invsqrt[world % IMPRATIOS];

    float tangent_squared = 0, own_share = 0;
    for (int axis = 1; axis < cones.condim[contact]; axis++) {
        const float scaled = rows.jaref[world][normal_row + axis] * friction[axis - 1];
        tangent_squared += scaled * scaled;
        if (normal_row + axis == row) own_share = scaled * friction[axis - 1];
    }
    const float normal = rows.jaref[world][normal_row] * mu, tangent = sqrtf(tangent_squared);
    if (normal >= mu * tangent) return {0, SATISFIED};
    if (mu * normal + tangent <= 0 || (tangent == 0 && normal < 0)) return quadratic;

    const float stiffness = safe_divide(rows.D[world][normal_row], mu * mu * (1 + mu * mu));
    const float normal_force = -stiffness * (normal - mu * tangent) * mu;
    return {row == normal_row ? normal_force : -safe_divide(normal_force, tangent) * own_share, CONE};
}

// Stores a row's force and state. Returns its weight in H, which is D if its cost is quadratic, and otherwise zero.
__device__ float update_row(const Rows& rows, const Cones& cones, unsigned world, int row, float jaref) {
    const int type = rows.type[world][row];
    const float D = rows.D[world][row];
    Force force = {-D * jaref, QUADRATIC};
    if (type == FRICTION_DOF || type == FRICTION_TENDON) {
        const float loss = rows.friction_loss[world][row], limit = safe_divide(loss, D);
        if (jaref >= limit) force = {-loss, LINEAR_POSITIVE};
        if (jaref <= -limit) force = {loss, LINEAR_NEGATIVE};
    } else if (ELLIPTIC && type == CONTACT_ELLIPTIC) {
        force = elliptic_force(rows, cones, world, row, force);
    } else if (type != EQUALITY && jaref >= 0) {
        force = {0, SATISFIED};
    }
    rows.force[world][row] = force.value;
    rows.state[world][row] = force.state;
    if (!ELLIPTIC) rows.is_quadratic[world][row] = force.state == QUADRATIC;
    return force.state == QUADRATIC ? D : 0;
}
