//! The backend that hands whole pods to interLink.
