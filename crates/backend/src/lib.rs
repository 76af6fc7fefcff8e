//! What a ferrolet node asks of whatever runs its pods.
