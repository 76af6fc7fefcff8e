//! Who a container runs as, from its security context and its image's accounts.

use ferrolet_cri::api::{LinuxContainerSecurityContext, SupplementalGroupsPolicy};
use ferrolet_storage::{FileError, Result};

use crate::spec::User;

/// The content of the image's `/etc/passwd` and `/etc/group`.
pub struct Accounts<'a> {
    pub passwd: &'a str,
    pub group: &'a str,
}

impl Accounts<'_> {
    /// `image_user` is a name or a number, and may have a group after a colon.
    pub fn user(&self, security: &LinuxContainerSecurityContext, image_user: &str) -> Result<User> {
        let (image_user, image_group) = image_user.split_once(':').unwrap_or((image_user, ""));
        let image_user = if image_user.is_empty() { "0" } else { image_user };
        let wanted = match (security.run_as_username.as_str(), &security.run_as_user) {
            ("", Some(uid)) => checked(uid.value)?.to_string(),
            ("", None) => image_user.into(),
            (name, _) => name.into(),
        };
        let number = wanted.parse::<i64>().ok().map(checked).transpose()?;
        let account = rows(self.passwd).find(|row| number.map_or(row.name == wanted, |uid| row.id == uid));
        let uid = number.or(account.as_ref().map(|row| row.id)).ok_or_else(|| unknown("user", &wanted, "passwd"))?;
        let gid = match &security.run_as_group {
            Some(gid) => checked(gid.value)?,
            // CRI passes on the image's user without its group.
            None if wanted == image_user && !image_group.is_empty() => self.group_id(image_group)?,
            None => account.as_ref().and_then(|row| row.fourth.parse().ok()).unwrap_or(0),
        };
        // With the primary group among them, a set-group-id program cannot be used to shed it.
        let mut additional_gids = vec![gid];
        for group in &security.supplemental_groups {
            additional_gids.push(checked(*group)?);
        }
        let home = account.as_ref().map(|row| row.home).filter(|home| !home.is_empty()).unwrap_or("/").into();
        if let (Some(account), SupplementalGroupsPolicy::Merge) = (account, security.supplemental_groups_policy()) {
            let joined = rows(self.group).filter(|group| group.fourth.split(',').any(|member| member == account.name));
            additional_gids.extend(joined.map(|group| group.id));
        }
        let mut seen = std::collections::BTreeSet::new();
        additional_gids.retain(|gid| seen.insert(*gid));
        Ok(User { uid, gid, additional_gids, home })
    }

    fn group_id(&self, group: &str) -> Result<u32> {
        let by_name = || rows(self.group).find(|row| row.name == group).map(|row| row.id);
        group.parse().map_or_else(|_| by_name().ok_or_else(|| unknown("group", group, "group")), checked)
    }
}

struct Row<'a> {
    name: &'a str,
    id: u32,
    /// A user's group, or a group's members.
    fourth: &'a str,
    home: &'a str,
}

fn rows(file: &str) -> impl Iterator<Item = Row<'_>> {
    file.lines().map(str::trim).filter(|line| !line.starts_with('#')).filter_map(|line| {
        let mut fields = line.split(':');
        let (name, id) = (fields.next()?, checked(fields.nth(1)?.parse().ok()?).ok()?);
        Some(Row { name, id, fourth: fields.next().unwrap_or_default(), home: fields.nth(1).unwrap_or_default() })
    })
}

/// An id that wrapped around, or that the kernel reads as "no change", would pass `runAsNonRoot` and run as root.
fn checked(id: i64) -> Result<u32> {
    let valid = i32::try_from(id).ok().and_then(|id| u32::try_from(id).ok());
    valid.ok_or_else(|| FileError::Invalid(format!("the user or group id {id} is not from 0 to {}", i32::MAX)))
}

fn unknown(kind: &str, name: &str, file: &str) -> FileError {
    FileError::Invalid(format!("the image has no {kind} {name:?} in /etc/{file}"))
}
