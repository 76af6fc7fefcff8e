//! The text of `--help`, from the table.

use crate::KUBERNETES_VERSION;
use crate::table::{self, Class, SECTIONS, Setting};

const WIDTH: usize = 100;

pub(crate) fn text() -> String {
    let mut text = format!(
        "Runs this machine as a Kubernetes node, in place of the kubelet {KUBERNETES_VERSION}.

Usage: ferrolet [--config=FILE] [--kubeconfig=FILE] [FLAG...]
       ferrolet doctor [FLAG...]                                                  (see its --help)
       ferrolet run FILE...                                                       (see its --help)
       ferrolet explain [NAMESPACE/]POD [FLAG...]                                 (see its --help)
       ferrolet virtual --provider=process|interlink --nodename=NAME [FLAG...]    (see its --help)
       ferrolet fleet --nodes=N --kubeconfig=FILE [FLAG...]                       (see its --help)
       ferrolet containers [list|inspect|logs|clear] [FLAG...]                    (see its --help)
       ferrolet images [list|inspect|pull|import|remove] [FLAG...]                (see its --help)

Flags override the drop-ins of --config-dir, which override --config. A name in brackets is the
flag's field in those files.

  -h, --help
      Print this text.
  --version
      Print the Kubernetes version.
"
    );
    let has_effect = |setting: &&Setting| matches!(setting.class, Class::Honoured | Class::Warned);
    for section in SECTIONS {
        let flags = section.settings.iter().filter(|setting| !setting.flag.is_empty());
        let entries: String = flags.filter(has_effect).map(entry).collect();
        if !entries.is_empty() {
            text += &format!("\n{}:\n{entries}", section.title);
        }
    }
    for (class, title) in
        [(Class::Harmless, "Accepted, without effect"), (Class::Refused, "Refused, unless left at the default")]
    {
        let flags = table::settings().filter(|setting| setting.class == class && !setting.flag.is_empty());
        let names: String = flags.map(|setting| format!("--{} ", setting.flag)).collect();
        text += &format!("\n{title}:\n{}", wrap("  ", &names));
    }
    text
}

fn entry(setting: &Setting) -> String {
    let field = if setting.field.is_empty() { String::new() } else { format!("  [{}]", setting.field) };
    let default = if setting.default.is_empty() { String::new() } else { format!("Default: {}", setting.default) };
    let note = wrap("      ", &format!("{} {default}", setting.note));
    format!("  --{}{}{field}\n{note}", setting.flag, setting.kind.placeholder())
}

fn wrap(indent: &str, text: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("{indent}{word}")),
        }
    }
    lines.join("\n") + "\n"
}
