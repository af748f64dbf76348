//! Element-wise reduction in the fixed order.
