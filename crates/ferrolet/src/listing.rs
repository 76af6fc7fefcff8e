//! What `ferrolet containers` and `ferrolet images` share: their flags, and their tables.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Flags {
    /// The node's --root-dir.
    #[arg(long, global = true, value_name = "DIR", default_value = "/var/lib/kubelet")]
    pub root_dir: PathBuf,
    /// Print JSON in place of a table.
    #[arg(long, global = true)]
    pub json: bool,
}

/// Each column is as wide as its longest cell.
pub fn table<const N: usize>(heading: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [heading.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   ")).collect();
        cells.trim_end().to_owned()
    };
    Vec::from_iter(rows.iter().map(line)).join("\n")
}
