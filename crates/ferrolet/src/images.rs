//! `ferrolet images`: the built-in runtime's images. It works on the store itself, with or without a running agent.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, IsTerminal},
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use ferrolet_backend::RegistryCredentials;
use ferrolet_images::{Error, Image, Progress, Store};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use crate::{
    listing::{self, Flags},
    logging, output, process,
};

#[derive(Parser)]
#[command(name = "ferrolet images", no_binary_name = true, long_about = None)]
#[command(about = "Lists and changes the images of the built-in runtime")]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// List the images. This is the default.
    #[command(visible_alias = "ls")]
    List,
    /// Print an image's names, configuration and layers as JSON.
    Inspect {
        /// A name or an id.
        image: String,
    },
    /// Fetch an image from its registry.
    Pull {
        /// A name, such as nginx:1.27.
        image: String,
        /// Log in as this user, with the password on standard input.
        #[arg(long)]
        username: Option<String>,
    },
    /// Add the images of a `docker save` or OCI archive.
    Import {
        /// The archive, which may be compressed, or - for standard input.
        file: PathBuf,
        /// A name for the archive's one image.
        #[arg(long)]
        name: Option<String>,
    },
    /// Remove images with all of their names. Containers that use them keep running.
    #[command(visible_alias = "rm")]
    Remove {
        /// Names or ids.
        #[arg(required = true)]
        images: Vec<String>,
    },
}

pub fn main(arguments: &[OsString]) -> Result<()> {
    let Arguments { command, flags: Flags { root_dir, json } } = Arguments::parse_from(arguments);
    ensure!(rustix::process::geteuid().is_root(), "the image store needs root");
    logging::start(logging::Format::Text, 0)?;
    process::block_on(async {
        let text = run(command.unwrap_or(Command::List), &Store::dir_under(&root_dir), json).await?;
        output::print(&text)
    })
}

/// Gives the text to print: the images that the command was about.
async fn run(command: Command, dir: &Path, json: bool) -> Result<String> {
    let adds = matches!(command, Command::Pull { .. } | Command::Import { .. });
    ensure!(adds || dir.exists(), "there is no image store at {}: is --root-dir the node's?", dir.display());
    let store = Store::open(dir).await?;
    let find = async |name: String| store.find(&name).await?.ok_or(Error::NotFound(name));
    let images = match command {
        Command::List => store.list().await?,
        Command::Inspect { image } => return Ok(serde_json::to_string_pretty(&find(image).await?)?),
        Command::Pull { image, username } => vec![pull(&store, &image, username).await?],
        Command::Import { file, name } => store.import(open_archive(&file)?, name.as_deref()).await?,
        Command::Remove { images } => {
            // One wrong name removes nothing.
            let found = futures_util::future::try_join_all(images.into_iter().map(&find)).await?;
            for image in &found {
                store.remove(&image.id).await?;
            }
            found
        }
    };
    Ok(if json { serde_json::to_string_pretty(&images)? } else { table(&images) })
}

async fn pull(store: &Store, image: &str, username: Option<String>) -> Result<Image> {
    let mut login = username.map(|username| RegistryCredentials { username, ..Default::default() });
    if let Some(RegistryCredentials { password, .. }) = &mut login {
        ensure!(!io::stdin().is_terminal(), "pipe the password in, so that the terminal does not show it");
        *password = io::stdin().lines().next().context("standard input holds no password")??;
    }
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}  {msg}")?;
    let bar = ProgressBar::no_length().with_style(style);
    let show = |Progress { bytes, total_bytes, layers, total_layers }| {
        bar.set_length(total_bytes);
        bar.set_position(bytes);
        bar.set_message(format!("{layers}/{total_layers} layers"));
    };
    let outcome = store.pull(image, login.as_ref(), &show).await;
    bar.finish_and_clear();
    Ok(outcome?)
}

fn open_archive(path: &Path) -> Result<File> {
    if path != "-" {
        return File::open(path).with_context(|| format!("cannot open {}", path.display()));
    }
    ensure!(!io::stdin().is_terminal(), "standard input is a terminal, not an archive");
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// A row for each tag, or for each digest of an image without tags.
fn table(images: &[Image]) -> String {
    let mut rows = Vec::new();
    for image in images {
        let nameless = ["<none>".to_owned()];
        let names = [&image.tags, &image.digests].into_iter().find(|names| !names.is_empty());
        let id: String = image.id.trim_start_matches("sha256:").chars().take(12).collect();
        let row = |name: &String| [name.clone(), id.clone(), HumanBytes(image.size).to_string()];
        rows.extend(names.map_or(&nameless[..], Vec::as_slice).iter().map(row));
    }
    rows.sort();
    listing::table(["NAME", &format!("{:12}", "ID"), "SIZE"], rows)
}
