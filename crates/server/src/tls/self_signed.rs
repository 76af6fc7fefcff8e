//! The certificate of a node that was given none.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use ferrolet_storage::{During, FileError, if_present, replace_file};
use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, KeyPair, KeyUsagePurpose};

use super::{File, identity};
use crate::ServerError;

const NAMES: [&str; 2] = ["kubelet.crt", "kubelet.key"];
/// Allows for clients whose clocks are behind.
const BACKDATING: Duration = Duration::from_hours(1);
const LIFETIME: Duration = Duration::from_hours(365 * 24);

/// Makes sure that `directory` holds a usable certificate and key, and gives their paths.
pub(super) fn keep(host_name: &str, directory: &Path) -> Result<[PathBuf; 2], ServerError> {
    let paths = NAMES.map(|name| directory.join(name));
    match File::read(&paths[0]).and_then(|certificate| identity(&certificate, &File::read(&paths[1])?)) {
        Ok(_) => return Ok(paths),
        Err(ServerError::File(FileError::Io { source, .. })) if source.kind() == io::ErrorKind::NotFound => {}
        Err(error @ ServerError::Content { .. }) => tracing::warn!(%error, "replacing the serving certificate"),
        Err(error) => return Err(error),
    }
    let [certificate, key] = generate(host_name, directory)?;
    fs::create_dir_all(directory).during("create", directory)?;
    for (File { path, content }, mode) in [(key, 0o600), (certificate, 0o644)] {
        // What was there may be somebody's own.
        if_present(fs::rename(&path, path.with_added_extension("damaged"))).during("set aside", &path)?;
        replace_file(&path, &content, mode)?;
    }
    Ok(paths)
}

/// Gives a new certificate and its key, named as files of `directory`.
pub(super) fn generate(host_name: &str, directory: &Path) -> Result<[File; 2], ServerError> {
    let failed =
        |error: rcgen::Error| ServerError::SelfSigned { host_name: host_name.into(), problem: error.to_string() };
    let now = SystemTime::now();
    let mut parameters = CertificateParams::new([host_name.to_owned()]).map_err(failed)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, host_name);
    parameters.not_before = (now - BACKDATING).into();
    parameters.not_after = (now + LIFETIME).into();
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // Each handshake signs with it, which takes milliseconds on the default curve, P-384.
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(failed)?;
    let certificate = parameters.self_signed(&key).map_err(failed)?;
    let file = |name, pem: String| File { path: directory.join(name), content: pem.into() };
    Ok([file(NAMES[0], certificate.pem()), file(NAMES[1], key.serialize_pem())])
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_good_pair_is_reused_and_a_damaged_one_set_aside() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("pki");
        let [certificate, key] = keep("node", &directory).unwrap();
        let first = fs::read(&certificate).unwrap();
        assert_eq!(fs::metadata(&key).unwrap().permissions().mode() & 0o777, 0o600);

        keep("node", &directory).unwrap();
        assert_eq!(fs::read(&certificate).unwrap(), first);

        let [_, other_key] = generate("node", &directory).unwrap();
        fs::write(&key, other_key.content).unwrap();
        keep("node", &directory).unwrap();
        assert_eq!(fs::read(directory.join("kubelet.crt.damaged")).unwrap(), first);
        assert!(identity(&File::read(&certificate).unwrap(), &File::read(&key).unwrap()).is_ok());
    }
}
