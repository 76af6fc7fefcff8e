//! The `KubeletConfiguration` file and its drop-ins.

use std::fs;
use std::path::{Path, PathBuf};

use ferrolet_formats::document::Document;
use serde_json::Value;

use crate::ConfigError;
use crate::kind::{Kind, describe};
use crate::table::{self, Setting};
use crate::values::Values;

const HEADER: [(&str, &str); 2] = [("apiVersion", "kubelet.config.k8s.io/v1beta1"), ("kind", "KubeletConfiguration")];

/// A file that sets every field and gate has about 500.
const MAX_VALUES: usize = 5000;

/// Lays the main file and then each drop-in over `values`.
pub(crate) fn apply(main: Option<&Path>, drop_ins: Option<&Path>, values: &mut Values) -> Result<(), ConfigError> {
    if let Some(path) = main {
        File::read(path, Role::Main)?.apply(values)?;
        values.derive_report_frequency();
    }
    if let Some(directory) = drop_ins {
        apply_drop_ins(directory, values)?;
    }
    values.merge_default_eviction()
}

fn apply_drop_ins(directory: &Path, values: &mut Values) -> Result<(), ConfigError> {
    let list = || -> std::io::Result<Vec<(PathBuf, bool)>> {
        fs::read_dir(directory)?.map(|entry| entry.and_then(|e| Ok((e.path(), e.file_type()?.is_dir())))).collect()
    };
    let mut entries = list().map_err(|error| ConfigError::invalid(directory.display(), error))?;
    entries.sort();
    for (path, is_directory) in entries {
        if is_directory {
            apply_drop_ins(&path, values)?;
        } else if path.as_os_str().as_encoded_bytes().ends_with(b".conf") {
            File::read(&path, Role::DropIn)?.apply(values)?;
        } else {
            values.warnings.push(format!("{}: skipped, as a drop-in's name ends in .conf", path.display()));
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Its maps replace the defaults, and its relative paths start from its own directory.
    Main,
    /// A JSON merge patch: maps merge, and `null` removes.
    DropIn,
}

struct File<'a> {
    path: &'a Path,
    role: Role,
    document: Document,
}

impl<'a> File<'a> {
    fn read(path: &'a Path, role: Role) -> Result<Self, ConfigError> {
        let document = Document::read(path).map_err(|error| ConfigError::invalid(path.display(), error))?;
        if count_values(&document.value) > MAX_VALUES {
            return Err(ConfigError::invalid(path.display(), format!("holds more than {MAX_VALUES} values")));
        }
        Ok(Self { path, role, document })
    }

    fn place(&self, field: &str) -> String {
        let line = self.document.line_of(field).map(|line| format!("line {line}: ")).unwrap_or_default();
        format!("{}: {line}{field}", self.path.display())
    }

    fn apply(&self, values: &mut Values) -> Result<(), ConfigError> {
        for (field, expected) in HEADER {
            let found = self.document.value[field].as_str();
            if found != Some(expected) {
                let found = found.map_or("but is missing".to_owned(), |found| format!("not {found:?}"));
                return Err(ConfigError::invalid(self.place(field), format!("must be {expected}, {found}")));
            }
        }
        values.warnings.extend(self.document.warnings.iter().map(|text| format!("{}: {text}", self.path.display())));
        let fields = self.document.value.as_object().into_iter().flatten();
        fields
            .filter(|(name, _)| HEADER.iter().all(|(header, _)| header != name))
            .try_for_each(|(name, value)| self.apply_field("", name, value, values))
    }

    fn apply_field(&self, prefix: &str, name: &str, value: &Value, values: &mut Values) -> Result<(), ConfigError> {
        let field = format!("{prefix}{name}");
        let known = || table::settings().filter(|setting| !setting.field.is_empty() && !name.contains('.'));
        if let Some(setting) = known().find(|setting| setting.field == field) {
            return self.apply_setting(setting, value, values);
        }
        let prefix = format!("{field}.");
        let mut children = known().filter(|setting| setting.field.starts_with(&prefix)).peekable();
        if children.peek().is_none() {
            let meant = known().find(|setting| setting.field.eq_ignore_ascii_case(&field));
            let hint = meant.map(|setting| format!(" (the known one is {})", setting.field)).unwrap_or_default();
            values.warnings.push(format!("{}: unknown field, ignored{hint}", self.place(&field)));
            return Ok(());
        }
        match value {
            Value::Null => children.try_for_each(|setting| values.reset(setting)),
            Value::Object(fields) => {
                fields.iter().try_for_each(|(name, value)| self.apply_field(&prefix, name, value, values))
            }
            _ => Err(ConfigError::invalid(self.place(&field), format!("expected a map, not {}", describe(value)))),
        }
    }

    fn apply_setting(&self, setting: &'static Setting, value: &Value, values: &mut Values) -> Result<(), ConfigError> {
        if value.is_null() || (setting.kind.is_zero(value) && !setting.keeps_zero) {
            return values.reset(setting);
        }
        let invalid = |cause| ConfigError::invalid(self.place(setting.field), cause);
        let mut value = setting.kind.read_field(value).map_err(invalid)?;
        if let (Role::Main, Kind::Path, Value::String(path)) = (self.role, setting.kind, &mut value) {
            let absolute = std::path::absolute(self.path.with_file_name(&path));
            *path = absolute.map_err(|error| invalid(error.to_string()))?.display().to_string();
        }
        let place = |key: &str| self.place(format!("{}.{key}", setting.field).trim_end_matches('.'));
        match self.role {
            Role::Main => values.replace(setting, value, &place),
            Role::DropIn => values.merge(setting, value, &place),
        }
        Ok(())
    }
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}
