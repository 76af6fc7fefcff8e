//! The backend that runs each container as a host process.
