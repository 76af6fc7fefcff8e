//! Static pods from manifest files and URLs.
