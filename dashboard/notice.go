package dashboard

import (
	"net/http"
	"net/url"
	"path"
	"strconv"
)

// origin is the page that a form came from. Whatever the form says, it is one of the dashboard's.
func origin(r *http.Request) (page string, query url.Values) {
	back, err := url.Parse(r.PostForm.Get("back"))
	if err != nil {
		return "", url.Values{}
	}
	if _, page = path.Split(back.Path); pages[page] == nil {
		return "", url.Values{}
	}
	return page, back.Query()
}

// done redirects to the form's page, with the result of the change in the query.
func done(r *http.Request, did string, changed int64) reply {
	page, query := origin(r)
	if did == "delete" && page == "job" {
		page, query = "jobs", url.Values{}
	}
	query.Set("did", did)
	query.Set("changed", strconv.FormatInt(changed, 10))
	return func(w http.ResponseWriter, _ *http.Request) { redirect(w, address(page, query)) }
}

var notices = map[string]string{
	"pause": "The task is paused. Its running jobs will finish.", "resume": "The task is resumed.",
	"limit": "The limit is set.", "unlimit": "The limit is removed.",
}

// takeNotice removes what done added to a query, and returns it as a message. The query holds no
// message text, so a crafted link can't put its own on the page.
func takeNotice(query url.Values) string {
	did := query.Get("did")
	changed, err := strconv.ParseInt(query.Get("changed"), 10, 64)
	query.Del("did")
	query.Del("changed")
	if change, ok := bulkChanges[did]; ok && err == nil {
		return change.Past + " " + count(changed, "job") + "."
	}
	return notices[did]
}
