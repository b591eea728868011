//! The full screen on which `mayfly top` draws.

use std::io;
use std::os::fd::AsFd;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::termios;
use nix::sys::termios::{LocalFlags, SetArg, Termios};
use terminal_size::terminal_size_of;

use super::output;

/// Escape sequences: the alternate screen without a cursor or line wrap, and the way back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

/// The terminal, for as long as `top` has it.
pub(crate) struct Screen {
    /// The keyboard's settings as they were, if there is one.
    keyboard: Option<Termios>,
}

impl Screen {
    pub(crate) fn enter() -> Result<Screen> {
        let screen = Screen { keyboard: termios::tcgetattr(io::stdin()).ok() };
        if let Some(mut settings) = screen.keyboard.clone() {
            settings.local_flags.remove(LocalFlags::ICANON | LocalFlags::ECHO);
            termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &settings)?;
        }
        output::print(ENTER)?;
        Ok(screen)
    }

    /// The text that redraws the screen with `lines(height)`. The second line is the table's head.
    pub(crate) fn frame(&self, lines: impl Fn(usize) -> Vec<String>) -> String {
        let height = terminal_size_of(io::stdout()).map_or(usize::MAX, |(_, rows)| rows.0.into());
        let mut lines = lines(height);
        lines[1] = format!("\x1b[7m{}\x1b[m", lines[1]);
        lines.truncate(height);
        format!("\x1b[H\x1b[K{}\x1b[J", lines.join("\n\x1b[K"))
    }

    /// Whether the user has pressed `q`.
    pub(crate) fn is_dismissed(&self) -> bool {
        let (input, mut keys) = (io::stdin(), [0; 64]);
        let mut wanted = [PollFd::new(input.as_fd(), PollFlags::POLLIN)];
        self.keyboard.is_some()
            && poll(&mut wanted, PollTimeout::ZERO) == Ok(1)
            && nix::unistd::read(&input, &mut keys).is_ok()
            && keys.iter().any(|key| key.eq_ignore_ascii_case(&b'q'))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = output::print(LEAVE);
        if let Some(settings) = &self.keyboard {
            let _ = termios::tcsetattr(io::stdin(), SetArg::TCSAFLUSH, settings);
        }
    }
}
