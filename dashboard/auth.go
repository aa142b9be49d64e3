package dashboard

import (
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"net/http"
	"strings"

	"github.com/pgwork/pgwork"
)

// An Authorizer decides who may use the dashboard. It is ordinary HTTP middleware, so that of your
// application fits: it passes a request on, or answers it with a refusal or a sign-in page.
type Authorizer func(next http.Handler) http.Handler

// Allow lets in the requests that allowed approves, and answers others with 403.
func Allow(allowed func(*http.Request) bool) Authorizer {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !allowed(r) {
				http.Error(w, "You may not see this dashboard.", http.StatusForbidden)
				return
			}
			next.ServeHTTP(w, r)
		})
	}
}

// AllowEveryone is the [Authorizer] for a dashboard that something in front of it already guards.
func AllowEveryone(next http.Handler) http.Handler { return next }

const minTokenBytes = 16

// Token lets in those who know a secret of at least 16 bytes, such as [crypto/rand.Text] returns.
// A browser opens any page once with ?token=secret, gets a session cookie, and is sent on to the
// address without the secret. A program sends "Authorization: Bearer secret". Others get 401.
func Token(secret string) (Authorizer, error) {
	if len(secret) < minTokenBytes {
		return nil, fmt.Errorf("%w: the dashboard's token is %d bytes long, and must be at least %d", pgwork.ErrInvalid, len(secret), minTokenBytes)
	}
	// Cookies ignore ports, so each secret has its own name, for several dashboards on one host.
	name := fmt.Sprintf("pgwork_%.4x", sha256.Sum256([]byte("name:"+secret)))
	session := fmt.Sprintf("%x", sha256.Sum256([]byte("session:"+secret)))

	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			query := r.URL.Query()
			cookie, noCookie := r.Cookie(name)
			scheme, bearer, _ := strings.Cut(r.Header.Get("Authorization"), " ")
			switch {
			case r.Method == http.MethodGet && equal(query.Get("token"), secret):
				secure := r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https"
				http.SetCookie(w, &http.Cookie{Name: name, Value: session, HttpOnly: true, Secure: secure, SameSite: http.SameSiteLaxMode})
				query.Del("token")
				redirect(w, address(pageName(r), query))
			case noCookie == nil && equal(cookie.Value, session), strings.EqualFold(scheme, "Bearer") && equal(bearer, secret):
				next.ServeHTTP(w, r)
			default:
				w.Header().Set("WWW-Authenticate", `Bearer realm="pgwork"`)
				http.Error(w, "This dashboard needs its token. Open the address that ends in ?token=…", http.StatusUnauthorized)
			}
		})
	}, nil
}

func equal(given, want string) bool {
	return subtle.ConstantTimeCompare([]byte(given), []byte(want)) == 1
}
