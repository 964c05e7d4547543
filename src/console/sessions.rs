//! Logins. The cluster checks each password, and a random token then stands for it.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use uuid::Uuid;

use super::error::ApiError;
use super::snapshot::Sampling;
use super::user::User;
use crate::client::{Admin, ConnectionConfig, ErrorKind};
use crate::security::Secret;
use crate::security::sasl::{Login, Mechanism};

/// Each has a sampler, which loads the cluster.
const MAX_USERS: usize = 32;
/// A further login ends the user's oldest session.
const MAX_SESSIONS_PER_USER: usize = 8;
const IDLE_TIMEOUT: Duration = Duration::from_secs(60 * 60);
const LIFETIME: Duration = Duration::from_secs(12 * 60 * 60);
/// With the delay, these hold guessing to so many passwords a second. One address cannot take all turns.
const MAX_CONCURRENT_LOGINS: usize = 16;
const MAX_CONCURRENT_LOGINS_PER_ADDRESS: usize = 2;
const FAILED_LOGIN_DELAY: Duration = Duration::from_secs(1);

/// A tail holds it weakly, and so ends with it.
pub struct Session {
    /// `None` if the console has no logins.
    pub name: Option<String>,
    pub user: Arc<User>,
}

pub enum Sessions {
    /// Everybody acts through the console's own connection settings.
    Shared(Arc<Session>),
    Personal(Box<Logins>),
}

pub struct Logins {
    connection: ConnectionConfig,
    mechanism: Mechanism,
    sampling: Sampling,
    /// The address of each login that is under way.
    attempts: Mutex<Vec<IpAddr>>,
    by_token: Mutex<HashMap<String, Entry>>,
}

struct Entry {
    session: Arc<Session>,
    password: Secret,
    started_at: Instant,
    used_at: Instant,
}

struct Attempt<'a> {
    logins: &'a Logins,
    peer: IpAddr,
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let mut attempts = self.logins.attempts();
        if let Some(index) = attempts.iter().position(|it| *it == self.peer) {
            attempts.swap_remove(index);
        }
    }
}

impl Sessions {
    pub fn new(
        connection: ConnectionConfig,
        mechanism: Option<Mechanism>,
        sampling: Sampling,
    ) -> io::Result<Self> {
        let Some(mechanism) = mechanism else {
            let user = Arc::new(User::start(connection, sampling)?);
            return Ok(Self::Shared(Arc::new(Session { name: None, user })));
        };
        Ok(Self::Personal(Box::new(Logins {
            connection,
            mechanism,
            sampling,
            attempts: Mutex::default(),
            by_token: Mutex::default(),
        })))
    }

    pub fn find(&self, token: Option<&str>) -> Option<Arc<Session>> {
        match self {
            Self::Shared(session) => Some(session.clone()),
            Self::Personal(logins) => {
                let mut live = logins.live(Instant::now());
                let entry = live.get_mut(token?)?;
                entry.used_at = Instant::now();
                Some(entry.session.clone())
            }
        }
    }

    pub fn logins(&self) -> Result<&Logins, ApiError> {
        match self {
            Self::Shared(_) => Err(ApiError::invalid("this console has no logins")),
            Self::Personal(logins) => Ok(logins),
        }
    }

    /// Ends the expired sessions, and with them their samplers and tails.
    pub fn expire(&self) {
        if let Self::Personal(logins) = self {
            drop(logins.live(Instant::now()));
        }
    }
}

impl Logins {
    fn live(&self, now: Instant) -> MutexGuard<'_, HashMap<String, Entry>> {
        let mut entries = self.by_token.lock().unwrap_or_else(PoisonError::into_inner);
        entries.retain(|_, entry| {
            now - entry.used_at < IDLE_TIMEOUT
                && now - entry.started_at < LIFETIME
                && !entry.session.user.is_refused()
        });
        entries
    }

    fn attempts(&self) -> MutexGuard<'_, Vec<IpAddr>> {
        self.attempts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn begin_attempt(&self, peer: IpAddr) -> Option<Attempt<'_>> {
        let mut attempts = self.attempts();
        let own = attempts.iter().filter(|it| **it == peer).count();
        (attempts.len() < MAX_CONCURRENT_LOGINS && own < MAX_CONCURRENT_LOGINS_PER_ADDRESS).then(
            || {
                attempts.push(peer);
                Attempt { logins: self, peer }
            },
        )
    }

    /// Returns the new session's token. This blocks.
    pub fn log_in(&self, peer: IpAddr, name: String, password: Secret) -> Result<String, ApiError> {
        let busy = || ApiError::busy("too many logins are under way; try again");
        let _attempt = self.begin_attempt(peer).ok_or_else(busy)?;
        let login = Login::new(self.mechanism, &name, password.clone());
        let connection = self.connection.clone().with_login(login);
        if let Err(error) = Admin::connect(connection.clone()) {
            std::thread::sleep(FAILED_LOGIN_DELAY);
            return Err(match error.kind() {
                ErrorKind::Authentication => ApiError::new(StatusCode::UNAUTHORIZED, error),
                _ => error.into(),
            });
        }
        self.admit(name, password, connection)
    }

    fn admit(
        &self,
        name: String,
        password: Secret,
        connection: ConnectionConfig,
    ) -> Result<String, ApiError> {
        let (name, now) = (Some(name), Instant::now());
        let mut live = self.live(now);
        // A session with another password is from before that was changed.
        live.retain(|_, it| it.session.name != name || it.password.expose() == password.expose());
        let own = Vec::from_iter(live.iter().filter(|(_, it)| it.session.name == name));
        let user = match own.iter().min_by_key(|(_, entry)| entry.started_at) {
            Some(&(token, oldest)) => {
                let (token, user) = (token.clone(), oldest.session.user.clone());
                if own.len() == MAX_SESSIONS_PER_USER {
                    live.remove(&token);
                }
                user
            }
            None => {
                let names = live.values().map(|entry| &entry.session.name);
                if names.collect::<std::collections::HashSet<_>>().len() == MAX_USERS {
                    return Err(ApiError::busy(format!("{MAX_USERS} users are logged in")));
                }
                Arc::new(User::start(connection, self.sampling).map_err(ApiError::busy)?)
            }
        };
        let token = Uuid::new_v4().simple().to_string();
        let entry = Entry {
            session: Arc::new(Session { name, user }),
            password,
            started_at: now,
            used_at: now,
        };
        live.insert(token.clone(), entry);
        Ok(token)
    }

    pub fn log_out(&self, token: &str) {
        self.live(Instant::now()).remove(token);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No broker is needed once a password has been checked, and this address list names none.
    fn admit(sessions: &Sessions, name: &str) -> Result<String, ApiError> {
        (sessions.logins()?).admit(name.to_owned(), Secret::new("secret"), "".into())
    }

    fn sessions() -> Sessions {
        Sessions::new("".into(), Some(Mechanism::Plain), Sampling::DEFAULT).unwrap()
    }

    #[test]
    fn sessions_and_users_are_bounded() {
        let sessions = sessions();
        let tokens = [(); MAX_SESSIONS_PER_USER + 1].map(|()| admit(&sessions, "ann").unwrap());
        assert!(sessions.find(Some(&tokens[0])).is_none());
        assert!(
            tokens[1..]
                .iter()
                .all(|it| sessions.find(Some(it)).is_some())
        );
        let others = (0..MAX_USERS).filter(|it| admit(&sessions, &it.to_string()).is_ok());
        assert_eq!(others.count(), MAX_USERS - 1);
    }

    #[test]
    fn guesses_from_one_address_leave_others_their_turn() {
        let sessions = sessions();
        let begin = |host| (sessions.logins().unwrap()).begin_attempt([127, 0, 0, host].into());
        let guesses = Vec::from_iter((0..100).filter_map(|_| begin(1)));
        let others = Vec::from_iter((2..100).filter_map(begin));
        assert_eq!((guesses.len(), others.len()), (2, 14));
        drop(guesses);
        assert!(begin(1).is_some());
    }

    #[test]
    fn a_session_ends_when_it_is_idle_or_old() {
        let (sessions, minute) = (sessions(), Duration::from_secs(60));
        let (logins, start) = (sessions.logins().unwrap(), Instant::now());
        let [_, busy] = ["ann", "bob"].map(|name| admit(&sessions, name).unwrap());
        assert_eq!(logins.live(start + IDLE_TIMEOUT - minute).len(), 2);
        logins.live(start).get_mut(&busy).unwrap().used_at = start + LIFETIME;
        assert_eq!(logins.live(Instant::now() + IDLE_TIMEOUT).len(), 1);
        assert_eq!(logins.live(Instant::now() + LIFETIME).len(), 0);
    }
}
