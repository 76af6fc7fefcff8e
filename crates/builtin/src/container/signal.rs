//! The signal that an image wants to be stopped with.

/// The real-time signals as C libraries and `kill` number them.
const REAL_TIME: (i32, i32) = (34, 64);

macro_rules! named {
    ($($signal:ident)*) => { &[$((stringify!($signal), libc::$signal)),*] };
}

const NAMED: &[(&str, i32)] = named! {
    SIGABRT SIGALRM SIGBUS SIGCHLD SIGCONT SIGFPE SIGHUP SIGILL SIGINT SIGIO SIGIOT SIGKILL SIGPIPE SIGPOLL SIGPROF
    SIGPWR SIGQUIT SIGSEGV SIGSTOP SIGSYS SIGTERM SIGTRAP SIGTSTP SIGTTIN SIGTTOU SIGURG SIGUSR1 SIGUSR2 SIGVTALRM
    SIGWINCH SIGXCPU SIGXFSZ
};

/// Takes a number or a name, with or without `SIG`. No text is `SIGTERM`.
pub fn parse(text: &str) -> Option<i32> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let real_time = |base: i32, offset: &str| {
        let offset = if offset.is_empty() { 0 } else { offset.parse::<i8>().ok()? };
        Some(base + i32::from(offset)).filter(|number| (REAL_TIME.0..=REAL_TIME.1).contains(number))
    };
    match name.split_at_checked("RTMIN".len()) {
        _ if text.is_empty() => Some(libc::SIGTERM),
        Some(("RTMIN", offset)) => real_time(REAL_TIME.0, offset),
        Some(("RTMAX", offset)) => real_time(REAL_TIME.1, offset),
        _ => NAMED
            .iter()
            .find_map(|(known, number)| (known["SIG".len()..] == *name).then_some(*number))
            .or_else(|| text.parse().ok().filter(|number| (1..=REAL_TIME.1).contains(number))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_numbers() {
        for (text, number) in [("", 15), ("SIGQUIT", 3), ("int", 2), ("9", 9), ("SIGRTMIN+3", 37), ("RTMAX-1", 63)] {
            assert_eq!(parse(text), Some(number), "{text}");
        }
        for text in ["SIG", "0", "65", "-9", "SIGRTMIN-1", "SIGRTMAX+1", "SIGRTMIN+x", "TERMINATE", "éééé"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}
