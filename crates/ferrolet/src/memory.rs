//! Giving back memory that the agent no longer uses.
#![expect(unsafe_code, reason = "these calls to the C library have no safe wrapper")]

/// glibc keeps an arena for each thread unless it is told otherwise. Call this before there is a second thread.
pub fn use_one_arena() {
    // SAFETY: mallopt takes two integers.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// glibc keeps the pages that a burst has freed unless it is told otherwise.
pub fn trim_heap() {
    // SAFETY: malloc_trim takes an integer and is thread-safe.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Unmaps the program's code and constants. What start-up alone needed, such as the parsers of flags and files, stays
/// out; the kernel maps the rest again from its cache as it is used.
pub fn release_start_up_code() {
    unsafe extern "C" fn release(program: *mut libc::dl_phdr_info, _: usize, _: *mut libc::c_void) -> libc::c_int {
        // SAFETY: the loader passes a valid record, which points at as many headers as it says.
        let (base, segments) = unsafe {
            ((*program).dlpi_addr, std::slice::from_raw_parts((*program).dlpi_phdr, (*program).dlpi_phnum.into()))
        };
        let page = rustix::param::page_size() as u64;
        for segment in segments.iter().filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_W == 0) {
            let begin = base + segment.p_vaddr;
            let (first, end) = (begin.next_multiple_of(page), (begin + segment.p_filesz) / page * page);
            let length = usize::try_from(end.saturating_sub(first)).unwrap_or(0);
            // SAFETY: these are whole pages of a file that is mapped read-only, so they read the same afterwards.
            unsafe { libc::madvise(first as *mut libc::c_void, length, libc::MADV_DONTNEED) };
        }
        // The program comes first, and the libraries after it are shared with other processes.
        1
    }
    // SAFETY: the callback keeps no pointer.
    unsafe { libc::dl_iterate_phdr(Some(release), std::ptr::null_mut()) };
}
