// The laws of a row and of a dof. They are lambdas, so that a Warp snippet and a CUDA kernel can both take them in.

// Equalities come first, then friction rows, then one-sided ones. Returns the row's state at the residual x.
const auto row_law = [](int row, int ne, int nf, float D, const float& loss, float x, float& force, float& cost) {
    enum { SATISFIED, QUADRATIC, LINEAR_NEGATIVE, LINEAR_POSITIVE };
    force = -D * x, cost = -0.5f * force * x;
    if (row >= ne + nf && x >= 0) {
        force = cost = 0;
        return SATISFIED;
    }
    if (row < ne || row >= ne + nf || (force < loss && -force < loss)) return QUADRATIC;
    force = x <= 0 ? loss : -loss, cost = -force * x - 0.5f * loss * loss / D;
    return x <= 0 ? LINEAR_NEGATIVE : LINEAR_POSITIVE;
};

// Returns the dof's share of the cost.
const auto dof_law = [](float qacc, float Ma, float qfrc, float qacc_smooth, float qfrc_smooth, float& grad) {
    grad = Ma - qfrc_smooth - qfrc;
    return 0.5f * (Ma - qfrc_smooth) * (qacc - qacc_smooth);
};
