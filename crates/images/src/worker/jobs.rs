//! A pull and an import, from the name or the archive to the image.

use std::io;

use ferrolet_formats::ImageRef;
use ferrolet_storage::blocking;

use super::{Login, child::Reporter, install::install};
use crate::{
    Image, PullSettings,
    archive::Archive,
    digest::Digest,
    error::{Fault, refuse},
    registry::{Repository, Transport, hosts},
    source::{Shelf, Source, verify},
    store::{Disk, full_name, name_by_digest},
};

pub(super) async fn pull(
    disk: &Disk,
    name: &str,
    login: &Login,
    settings: &PullSettings,
    reporter: &Reporter,
) -> Result<Image, Fault> {
    let image = ImageRef::parse(name)?;
    let transport = Transport::new(hosts::read(&settings.registries)?, settings.stall_timeout);
    let mut faults = Vec::new();
    for repository in Repository::all(&transport, &image, login, settings.retry_delay)? {
        match pull_from(disk, &repository, &image, reporter).await {
            Ok(image) => {
                faults.iter().for_each(|fault| reporter.warn(&format!("a mirror was passed over: {fault}")));
                return Ok(image);
            }
            Err(fault) => faults.push(fault.to_string()),
        }
    }
    refuse!("{}", faults.join("; "))
}

async fn pull_from(
    disk: &Disk,
    repository: &Repository<'_>,
    image: &ImageRef,
    reporter: &Reporter,
) -> Result<Image, Fault> {
    let pinned: Option<Digest> = image.digest().map(str::parse).transpose()?;
    let reference = image.digest().or(image.tag()).unwrap_or("latest");
    let names = |digest: Digest| [full_name(image), name_by_digest(image, &digest.to_string())];

    // The registry is asked even for a digest that is present: that is how `imagePullPolicy: Always` checks the login.
    if let Some(known) = disk.find(&full_name(image))? {
        let current = match repository.peek(reference).await {
            // Some registries do not allow HEAD, and a refusal of GET says why.
            Err(Fault::Lasting(_)) => None,
            outcome => outcome?,
        };
        if let Some(names) = current.map(names).filter(|[_, by_digest]| known.digests.contains(by_digest))
            && let Some(image) = disk.register(known.id.parse()?, None, &names)?
        {
            return Ok(image);
        }
    }

    let json = repository.document(Shelf::Manifests, reference).await?;
    let (digest, source) = (Digest::of(&json), Source::Registry(repository));
    verify(digest, pinned.unwrap_or(digest))?;
    install(disk, source, &source.manifest(json).await?, &names(digest), reporter).await
}

pub(super) async fn import(disk: &Disk, name: Option<&str>, reporter: &Reporter) -> Result<Vec<Image>, Fault> {
    let copies = disk.new_scratch()?;
    let archive = blocking(|| Archive::read(&mut io::stdin(), copies)).await.or_else(|error| refuse!("{error}"))?;
    let mut listed = archive.images().await?;
    match (name, &mut listed[..]) {
        (_, []) => refuse!("it holds no image"),
        (Some(name), [only]) => only.names.push(full_name(&ImageRef::parse(name)?)),
        (Some(_), several) => refuse!("it holds {} images, which cannot all have one name", several.len()),
        (None, _) => {}
    }
    let mut images: Vec<Image> = Vec::new();
    for image in listed {
        let image = install(disk, Source::Archive(&archive), &image.manifest, &image.names, reporter).await?;
        images.retain(|earlier| earlier.id != image.id);
        images.push(image);
    }
    Ok(images)
}
